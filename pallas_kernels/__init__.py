"""GPU kernels for jrnn: arrays in, arrays out. Internal, and free to change in any release."""

from pallas_kernels.simulation import simulate, simulating
from pallas_kernels.target import TARGETS, Feature, Target, current_target

__all__ = ["TARGETS", "Feature", "Target", "current_target", "simulate", "simulating"]
