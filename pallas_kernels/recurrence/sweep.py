"""What the forward and backward kernels ask of a schedule: to take their seats through time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from pallas_kernels.recurrence.pairs import Pair
from pallas_kernels.recurrence.seats import Seat
from pallas_kernels.simt import Buffer, Machine, Value


class Arrays(NamedTuple):
    """A sweep's pytrees of arrays, by how it uses them. In a kernel, they hold buffers.

    Attributes:
        read: Are only read.
        rewritten: Are read and then written, in place.
        written: Start undefined, so a launch is given only their types.
        initial: What the seats carry into the first step. None stands for zeros.
        final: What they carry out of the last. A launch is given only the types.
    """

    read: Any
    rewritten: Any
    written: Any
    initial: Any
    final: Any


class Step(NamedTuple):
    """What a seat's step leaves: its carry, the next product's operands, each target's planes."""

    carry: Any
    operands: Sequence[Pair]
    results: list[list[Pair]]


Prepare = Callable[[Value, Value, list[list[Pair]]], Any]
Advance = Callable[[int, Any, Any, list[Pair]], Step]


class Sweep(Protocol):
    """One thread's seats, and their way through time."""

    seats: list[Seat]

    def run(
        self,
        carries: list[Any],
        first_operands: Sequence[Sequence[Pair]],
        prepare: Prepare,
        advance: Advance,
        targets: Sequence[Buffer],
    ) -> list[Any]:
        """Takes every seat through this launch's steps, and returns their carries.

        Args:
            carries: What each seat starts with.
            first_operands: What each seat gives to the first product.
            prepare: Does what it can with a step's index, flags and inputs.
            advance: Finishes a step, from a seat's index, its carry, what was prepared, and the
                product.
            targets: The `[B, T, ...]` arrays that results go to.
        """


# Starts a sweep from the arrays that each step reads, the flags, and whether each direction goes
# from the last step to the first.
Begin = Callable[[Sequence[Buffer], Buffer | None, Sequence[bool]], Sweep]
Kernel = Callable[[Machine, Begin, Arrays], None]
