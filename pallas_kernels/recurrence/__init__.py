"""A recurrent layer on fused kernels, for any elementwise gate function."""

from pallas_kernels.recurrence.expression import NotElementwiseError
from pallas_kernels.recurrence.gates import Gates, Operands
from pallas_kernels.recurrence.layer import Layer, Start, Weights, size_reason

__all__ = ["Gates", "Layer", "NotElementwiseError", "Operands", "Start", "Weights", "size_reason"]
