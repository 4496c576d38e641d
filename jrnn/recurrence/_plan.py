"""Chooses how the scan engine arranges a gated cell's loop on this machine."""

import dataclasses

import jax

from jrnn import _checks

# XLA replays an unrolled body on a GPU as one CUDA graph. On a CPU, unrolling only loses.
GPU_UNROLL = 8
# In a shorter loop, the time that unrolling saves doesn't repay the time that it takes to compile.
MIN_STEPS_TO_UNROLL = 32
MIN_STEPS_TO_HOIST = 2
# A narrower cell's weights stay in a CPU's cache, and its whole step is one small loop.
MIN_WIDE_UNITS = 64


def _platform() -> str:
    return jax.default_backend()


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a loop is arranged. Every plan computes the same function.

    Attributes:
        unroll: The number of steps in the loop's body.
        hoist: Whether derivatives multiply by the weights outside the loop. See `_hoisted`.
        by_gate: Whether each gate has matmuls of its own.
    """

    unroll: int = 1
    hoist: bool = False
    by_gate: bool = False


def plan_for(steps: int, units: int) -> Plan:
    """The plan for a gated cell. `steps` may be symbolic."""
    symbolic = _checks.is_symbolic((steps,))
    hoist = symbolic or steps >= MIN_STEPS_TO_HOIST
    if _platform() == "cpu":
        wide = units >= MIN_WIDE_UNITS
        return Plan(hoist=hoist and wide, by_gate=wide)
    unrolled = _platform() == "gpu" and not symbolic and steps >= MIN_STEPS_TO_UNROLL
    return Plan(unroll=GPU_UNROLL if unrolled else 1, hoist=hoist)
