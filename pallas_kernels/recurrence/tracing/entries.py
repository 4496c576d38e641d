"""Follows every entry of one row's arrays through a step.

Each entry that the kernel computes gets a number. An array is then a NumPy array of such numbers,
and a split, a concatenation or a reshape is the same operation on that. An entry that is computed
ahead of the loop has a negative number, which says where to find it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class State:
    """A part of the state."""

    part: int


@dataclasses.dataclass(frozen=True)
class Output:
    """One of the step's outputs."""

    index: int


@dataclasses.dataclass(frozen=True)
class Hoisted:
    """An array that needs no state, and that XLA computes ahead of the loop."""

    var: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """Weights, seen as `[blocks, inner, outer]`: a block-diagonal matrix, mostly of one block.

    Attributes:
        var: The array that holds them.
        order, shape: The transpose and the reshape that give its distinct blocks.
        repeats: How many times each of those is used.
        rows: The rows of a block that are used.
    """

    var: Any
    order: tuple[int, ...]
    shape: tuple[int, int, int]
    repeats: int
    rows: np.ndarray

    @property
    def blocks(self) -> int:
        return self.shape[0] * self.repeats

    def with_rows(self, rows: np.ndarray) -> "Matrix":
        return dataclasses.replace(self, rows=rows)


@dataclasses.dataclass(frozen=True, eq=False)
class Matmul:
    """The product of one operand by some matrices, side by side.

    If `operand` is given, it needs no state, and the product is a *projection*: XLA takes it for
    all the steps at once, from the entries of `operand` at `places`.
    """

    dtype: np.dtype
    exact: bool
    operand: Hoisted | None = None
    places: np.ndarray | None = None
    matrices: list[Matrix] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> tuple[int, int, int]:
        first = self.matrices[0]
        return first.blocks, len(first.rows), sum(matrix.shape[2] for matrix in self.matrices)


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction:
    """One of `REDUCTIONS`, over some entries of a row."""

    operation: str


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """Entries with consecutive numbers, which come about in one way.

    Attributes:
        subject: Without operands, a constant or what the entries are read from. With them, the
            elementwise function that gives the entries, or what its first operand is written to.
        numbers: The entries.
        dtype: Their type in a thread.
        operands: For each operand, the entry that each entry takes.
        places: Which entry of the subject each one is.
        blocks: For a `Matmul`, the block that `places` counts within.
        per_row: Whether every thread of a row has these entries, as it has a mean.
    """

    subject: Any
    numbers: np.ndarray
    dtype: np.dtype
    operands: Sequence[np.ndarray] = ()
    places: np.ndarray | None = None
    blocks: np.ndarray | None = None
    per_row: bool = False

    @property
    def writes(self) -> bool:
        return bool(self.operands) and self.places is not None


class Entries:
    """The operations of a step, in order, and the numbering of their entries."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.count = 0
        self._ahead: list[tuple[Hoisted | Matmul, np.dtype, int]] = []
        self._ahead_starts = [0]

    def add(self, subject: Any, size: int, dtype: np.dtype, **fields: Any) -> np.ndarray:
        numbers = np.arange(self.count, self.count + size)
        self.count += size
        self.operations.append(Operation(subject, numbers, dtype, **fields))
        return numbers

    def add_ahead(
        self, source: Hoisted | Matmul, size: int, dtype: np.dtype, first: int = 0
    ) -> np.ndarray:
        """The numbers of `size` entries of a source, from the `first` on."""
        start = self._ahead_starts[-1]
        self._ahead.append((source, dtype, first))
        self._ahead_starts.append(start + size)
        return ~np.arange(start, start + size)

    def find_ahead(self, numbers: np.ndarray) -> list[tuple[Any, np.dtype, np.ndarray, np.ndarray]]:
        """For each source among `numbers`: it, its type, which of `numbers` it has, and where."""
        ranges = np.searchsorted(self._ahead_starts, ~numbers, side="right") - 1
        found = []
        for index in np.unique(ranges[numbers < 0]):
            (source, dtype, first), which = self._ahead[index], np.flatnonzero(ranges == index)
            places = ~numbers[which] - self._ahead_starts[index] + first
            found.append((source, dtype, which, places))
        return found

    def load(self, numbers: np.ndarray, *, per_row: bool = False) -> np.ndarray:
        """`numbers`, with a new entry for each that is computed ahead.

        Each use gets its own, so that a scalar parameter doesn't tie together all that it scales.
        """
        loaded = numbers.copy()
        for source, dtype, which, places in self.find_ahead(numbers):
            loaded[which] = self.add(source, len(which), dtype, places=places, per_row=per_row)
        return loaded

    def owners(self, numbers: np.ndarray) -> list[Operation]:
        """The operations that these entries belong to, but for those computed ahead."""
        return [self.operations[i] for i in np.unique(self._owner_indices(numbers[numbers >= 0]))]

    def are_per_unit(self, numbers: np.ndarray) -> np.ndarray:
        per_row = np.array([each.per_row for each in self.operations] + [True])
        return ~per_row[self._owner_indices(numbers)]

    def _owner_indices(self, numbers: np.ndarray) -> np.ndarray:
        firsts = [each.numbers[0] for each in self.operations]
        return np.searchsorted(firsts, numbers, side="right") - 1
