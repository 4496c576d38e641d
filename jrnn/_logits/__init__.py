"""What CTC, transducers and their decoders share: checks, rows, and precise log-probabilities."""
