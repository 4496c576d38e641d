"""What XLA does on either side of a launch."""
