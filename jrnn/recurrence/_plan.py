"""Chooses how the scan engine arranges a step's loop on this machine."""

import dataclasses

from jrnn import _checks, _platform
from jrnn._checks import Shape
from pallas_kernels import target
from pallas_kernels.recurrence.ir.graph import dependents
from pallas_kernels.recurrence.ir.program import Program, nodes_of

# XLA replays an unrolled body on a GPU as one CUDA graph. On a CPU, unrolling only loses.
GPU_UNROLL = 8
# For a shorter loop or a longer step, the time saved doesn't repay the time taken to compile.
MIN_STEPS_TO_UNROLL = 32
MAX_NODES_TO_UNROLL = 300
# On a CPU, narrower products are faster in the plain loop.
MIN_WIDE_UNITS = 64


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a loop is arranged. Every plan computes the same function.

    Attributes:
        unroll: The number of steps in the loop's body. Those left over get a second loop.
        hoist: Whether the weights' gradients are taken outside the loop. See `_hoisted`.
        by_gate: Whether each gate of a hoisted loop has matmuls of its own. That is faster on a
            CPU, where a GPU wants few launches.
    """

    unroll: int = 1
    hoist: bool = False
    by_gate: bool = False


def plan_for(step: Program | None, shape: Shape) -> Plan:
    """The plan for a traced step, and inputs `[B, T, D]`, of which B and T may be symbolic."""
    products = [node for node in step.nodes if node.operation == "matmul"] if step else []
    if step is None or shape[1] == 1 or not products:
        return Plan()
    of_carry = dependents(nodes_of(step.carries), step.nodes)
    recurrent = [node.operands[1].shape for node in products if node in of_carry]
    units = max(map(min, recurrent or [node.operands[1].shape for node in products]))
    if target.default_device().platform == "cpu":
        return Plan(hoist=units >= MIN_WIDE_UNITS, by_gate=units >= MIN_WIDE_UNITS)
    if not _platform.on_gpu() or len(step.nodes) > MAX_NODES_TO_UNROLL:
        return Plan(hoist=True)
    gates = max(1, sum(outer for _, outer in recurrent) // units)
    return Plan(hoist=True, unroll=_gpu_unroll(units, gates, shape))


def _gpu_unroll(units: int, gates: int, shape: Shape) -> int:
    """The largest factor that costs little memory."""
    batch, steps, input_size = shape
    if _checks.is_symbolic((steps,)) or steps < MIN_STEPS_TO_UNROLL:
        return 1
    # The body's values must be small beside what the gradient keeps, which is less with few gates.
    largest = max(1, min(GPU_UNROLL, steps * min(gates, 4) // 32))
    if _checks.is_symbolic((batch,)) or batch * steps >= input_size + units:
        return largest
    # The weights are most of the memory, and a second loop would have its own gradient of them.
    return max(factor for factor in range(1, largest + 1) if steps % factor == 0)
