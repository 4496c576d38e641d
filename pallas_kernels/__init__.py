"""GPU kernels for jrnn: arrays in, arrays out. Internal, and free to change in any release."""

from pallas_kernels.simulation import simulate, simulating

__all__ = ["simulate", "simulating"]
