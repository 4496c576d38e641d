"""Emits a kernel as the program of one thread, in the instructions of `simt.Machine`."""
