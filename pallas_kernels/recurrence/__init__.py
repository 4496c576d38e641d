"""A recurrent layer on fused kernels, for any step that `trace_step` takes."""

from pallas_kernels.recurrence.expression import NotFusableError
from pallas_kernels.recurrence.host.layer import Direction, Layer, size_reason, target_reason
from pallas_kernels.recurrence.tracing.step import Arguments, Step, trace_step

__all__ = [
    "Arguments",
    "Direction",
    "Layer",
    "NotFusableError",
    "Step",
    "size_reason",
    "target_reason",
    "trace_step",
]
