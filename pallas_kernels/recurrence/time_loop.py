"""What the forward and backward kernels ask of a schedule: to take their threads through time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from pallas_kernels.recurrence.pairs import Pair
from pallas_kernels.recurrence.thread_tile import ThreadTile
from pallas_kernels.simt import Buffer, Machine, Value


class Arrays(NamedTuple):
    """A kernel's pytrees of arrays, by how it uses them. In a kernel, they hold buffers.

    Attributes:
        read: Are only read.
        rewritten: Are read and then written, in place.
        written: Start undefined, so a launch is given only their types.
        initial: What the tiles carry into the first step. None stands for zeros.
        final: What they carry out of the last. A launch is given only the types.
    """

    read: Any
    rewritten: Any
    written: Any
    initial: Any
    final: Any


class Step(NamedTuple):
    """What a tile's step leaves: its carry, the next matmul's operands, each target's slices."""

    carry: Any
    operands: Sequence[Pair]
    results: list[list[Pair]]


Prepare = Callable[[Value, Value, list[list[Pair]]], Any]
Advance = Callable[[int, Any, Any, list[Pair]], Step]


class TimeLoop(Protocol):
    """One thread's tiles, and their way through time."""

    tiles: list[ThreadTile]

    def run(
        self,
        carries: list[Any],
        first_operands: Sequence[Sequence[Pair]],
        prepare: Prepare,
        advance: Advance,
        targets: Sequence[Buffer],
    ) -> list[Any]:
        """Takes every tile through this launch's steps, and returns their carries.

        Args:
            carries: What each tile starts with.
            first_operands: What each tile gives to the first matmul.
            prepare: Does what it can with a step's index, flags and inputs.
            advance: Finishes a step, from a tile's index, its carry, what was prepared, and the
                matmul's result.
            targets: The `[B, T, ...]` arrays that results go to.
        """


# Starts a loop from the arrays that each step reads, the flags, and whether each direction goes
# from the last step to the first.
Begin = Callable[[Sequence[Buffer], Buffer | None, Sequence[bool]], TimeLoop]
Kernel = Callable[[Machine, Begin, Arrays], None]
