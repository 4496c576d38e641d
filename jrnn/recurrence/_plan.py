"""Chooses how the scan engine arranges a cell's loop on this machine."""

import dataclasses

from jrnn import _checks, _platform
from jrnn._checks import Shape
from jrnn.cells._cell import Cell
from jrnn.cells._gated import GatedCell
from pallas_kernels import target

# XLA replays an unrolled body on a GPU as one CUDA graph. On a CPU, unrolling only loses.
GPU_UNROLL = 8
# In a shorter loop, the time that unrolling saves doesn't repay the time that it takes to compile.
MIN_STEPS_TO_UNROLL = 32
# On a CPU, a narrower cell is faster in the plain loop.
MIN_WIDE_UNITS = 64


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a loop is arranged. Every plan computes the same function.

    Attributes:
        unroll: The number of steps in the loop's body. Those left over get a second loop.
        hoist: Whether the weights' gradients are taken outside the loop, if the step is just two
            matmuls and the cell's gates. See `_hoisted`.
        by_gate: Whether each gate of a hoisted loop has matmuls of its own. That is faster on a
            CPU, where a GPU wants few launches.
    """

    unroll: int = 1
    hoist: bool = False
    by_gate: bool = False


def plan_for(cell: Cell, shape: Shape) -> Plan:
    """The plan for inputs of shape `[B, T, D]`, of which B and T may be symbolic."""
    if shape[1] == 1 or not isinstance(cell, GatedCell):
        return Plan()
    if target.default_device().platform == "cpu":
        hoist = cell.hidden_size >= MIN_WIDE_UNITS
        return Plan(hoist=hoist, by_gate=hoist)
    return Plan(hoist=True, unroll=_gpu_unroll(cell, shape) if _platform.on_gpu() else 1)


def _gpu_unroll(cell: GatedCell, shape: Shape) -> int:
    """The largest factor that costs little memory."""
    batch, steps, input_size = shape
    if _checks.is_symbolic((steps,)) or steps < MIN_STEPS_TO_UNROLL:
        return 1
    # The body's values must be small beside what the gradient keeps, which is less with few gates.
    largest = max(1, min(GPU_UNROLL, steps * min(cell.num_gates, 4) // 32))
    if _checks.is_symbolic((batch,)) or batch * steps >= input_size + cell.hidden_size:
        return largest
    # The weights are most of the memory, and a second loop would have its own gradient of them.
    return max(factor for factor in range(1, largest + 1) if steps % factor == 0)
