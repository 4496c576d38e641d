"""The instructions that a kernel is written in.

A kernel is the program of one thread. Its values are bools, or integers or floats of 32 or 64 bits,
combined with Python's operators; memory, tensor cores and synchronisation go through a `Machine`.
Memory is moved in 32-bit words, held as int32, one, two or four at a time and aligned to the whole
access.

An instruction works on every target, if need be as a few older ones, unless it names a `Feature`.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.simt import program
from pallas_kernels.simt.program import (
    DOUBLE,
    FLOAT,
    LONG,
    WORD,
    Value,
    as_value,
    constant,
    emit,
    record,
)
from pallas_kernels.target import Feature, Target

WARP = 32
WARPGROUP = 128

# Those for which Python's operators have no equal, for the bits of the first operand and of the
# result. A shift's count is an int32, and one beyond the operand's width leaves no bit.
INTEGER_INSTRUCTIONS = {
    "shift_left": "shl.b{0}",
    "shift_right_logical": "shr.u{0}",
    "shift_right_arithmetic": "shr.s{0}",
    "population_count": "popc.b32",
    "unsigned_div": "div.u{0}",
    "unsigned_rem": "rem.u{0}",
    "unsigned_to_float": "cvt.rn.f{1}.u{0}",
    "float_to_unsigned": "cvt.rzi.u{1}.f{0}",
}

Index = Value | int
Condition = Value | bool
Carry = TypeVar("Carry")


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array in global memory, seen as a matrix whose columns are its last axis.

    Rows and columns are each int32, and are combined in 64 bits, so offsets never wrap.
    """

    handle: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    writable: bool = True

    def at(self, row: Index, column: Index = 0) -> "Global":
        return Global(self, row, column)


@dataclasses.dataclass(frozen=True)
class Global:
    """The address of an element of a `Buffer`. Adding a Python int to it costs no instruction.

    With `evict_first`, what `load` or `store` brings into L2 is the first to leave.
    """

    buffer: Buffer
    row: Index
    column: Index
    offset: int = 0
    evict_first: bool = False

    def __add__(self, elements: Index) -> "Global":
        if isinstance(elements, int):
            return dataclasses.replace(self, offset=self.offset + elements)
        return dataclasses.replace(self, column=self.column + elements)


@dataclasses.dataclass(frozen=True)
class Shared:
    """The address of a word of shared memory. Adding a Python int to it costs no instruction."""

    index: Index = 0
    offset: int = 0

    def __add__(self, words: "Index | Shared") -> "Shared":
        if isinstance(words, Shared):
            return Shared(self.index + words.index, self.offset + words.offset)
        if isinstance(words, int):
            return Shared(self.index, self.offset + words)
        return Shared(self.index + words, self.offset)


class Machine(abc.ABC):
    """What one thread can do.

    Attributes:
        target: The GPU that the kernel is for.
        thread: This thread's index in its block.
        block: This block's index in the grid. The blocks of a cluster are consecutive.
    """

    target: Target
    thread: Value
    block: Value

    # Control

    def loop(self, steps: Index, body: Callable[[Value, Carry], Carry], carry: Carry) -> Carry:
        """Runs `carry = body(step, carry)` `steps` times, the same in all threads of a warp."""
        first, structure = program.flatten(carry)

        def step(index: Value, *leaves: Value) -> Carry:
            self._begin_step()
            return body(index, structure.unflatten(leaves))

        dtypes = [value.dtype for value in first]
        block, next_structure = record(step, [WORD, *dtypes])
        _check_alike("A loop's carries", (first, structure), (block.results, next_structure))
        return structure.unflatten(emit("loop", [as_value(steps), *first], dtypes, [block]))

    @abc.abstractmethod
    def _begin_step(self) -> None: ...

    def when(
        self, condition: Condition, body: Callable[[], Carry], otherwise: Carry | None = None
    ) -> Carry:
        """`body()` if `condition`, else `otherwise` or zeros.

        Threads that wait for each other in `body` must all pass the same condition.
        """
        if condition is True:
            return body()
        taken, structure = record(body)
        dtypes = [value.dtype for value in taken.results]
        if otherwise is None:
            otherwise = structure.unflatten([constant(0, dtype) for dtype in dtypes])
        skipped, other = record(lambda: otherwise)
        _check_alike("A branch's results", (taken.results, structure), (skipped.results, other))
        return structure.unflatten(emit("branch", [as_value(condition)], dtypes, [taken, skipped]))

    def specialized(self, condition: Condition, body: Callable[[Condition], None]) -> None:
        """Runs `body(condition)`, for a condition that is the same in all threads of a warp.

        On a GPU each outcome gets its own copy of the code, in which the condition is a constant.
        """
        body(condition)

    # Memory

    @abc.abstractmethod
    def load(self, source: Global | Shared, words: int = 1, where: Condition = True) -> list[Value]:
        """Reads consecutive words, or gives zeros where `where` is false."""

    @abc.abstractmethod
    def store(
        self, target: Global | Shared, words: Sequence[Value], where: Condition = True
    ) -> None:
        """Writes consecutive words."""

    @abc.abstractmethod
    def load_half(self, source: Global, where: Condition = True) -> Value:
        """Reads one 16-bit element into the low half of a word, or gives zero."""

    @abc.abstractmethod
    def store_half(self, target: Global, word: Value, where: Condition = True) -> None:
        """Writes the low half of a word as one 16-bit element."""

    @abc.abstractmethod
    def accumulate(self, target: Shared, amount: Value, where: Condition = True) -> None:
        """Adds to an integer atomically."""

    @abc.abstractmethod
    def copy_async(
        self, target: Shared, source: Global, words: int = 1, where: Condition = True
    ) -> None:
        """Starts a copy that this thread may read after `commit_copies` and `wait_for_copies`.

        No `loop` or `when` may begin or end between a copy and its `commit_copies`.
        """

    @abc.abstractmethod
    def commit_copies(self) -> None:
        """Closes a group of this thread's copies."""

    @abc.abstractmethod
    def wait_for_copies(self, pending: int) -> None:
        """Waits for all of this thread's groups of copies but the latest `pending`."""

    # Other threads

    @abc.abstractmethod
    def shuffle(self, value: Value, lane: Index) -> Value:
        """The `value` held by lane `lane % 32` of this warp."""

    @abc.abstractmethod
    def sync_warp(self) -> None:
        """Waits for every thread of the warp, and makes their writes visible."""

    @abc.abstractmethod
    def sync_block(self) -> None:
        """Waits for every thread of the block, and makes their writes visible."""

    @abc.abstractmethod
    def take_turn(self, turn: Value, where: Condition) -> None:
        """Has a whole warpgroup wait until another calls `pass_turn`. Turns go from 0 to 14.

        This only steers when warpgroups run. Nothing may rely on it to order memory.
        """

    @abc.abstractmethod
    def pass_turn(self, turn: Value, where: Condition) -> None:
        """Lets the warpgroup go on that takes this turn next. A whole warpgroup calls it."""

    # Other blocks of a cluster. All of these need `Feature.CLUSTERS`.

    @abc.abstractmethod
    def sync_cluster(self) -> None:
        """Waits for every thread of the cluster, and makes their writes visible."""

    @abc.abstractmethod
    def init_barrier(self, barrier: Shared, where: Condition, arrivals: int = 1) -> None:
        """Makes two words an mbarrier, which counts arriving data. One thread calls it."""

    @abc.abstractmethod
    def expect_tx(self, barrier: Shared, words: int, where: Condition) -> None:
        """Adds to the words that end the barrier's phase. A phase takes `arrivals` such calls."""

    @abc.abstractmethod
    def wait(self, barrier: Shared, phase: Value) -> None:
        """Waits for the end of the barrier's `phase`-th phase. It orders only shared memory."""

    @abc.abstractmethod
    def st_async(
        self, peer: Index, target: Shared, words: Sequence[Value], barrier: Shared
    ) -> None:
        """Writes to the shared memory of block `peer` of the cluster, counted by its barrier."""

    @abc.abstractmethod
    def bulk_copy(
        self, target: Shared, source: Global, words: int, barrier: Shared, where: Condition
    ) -> None:
        """Starts a copy of a multiple of four words, counted by `barrier`. Needs `BULK_COPY`."""

    @abc.abstractmethod
    def fence_bulk_copies(self, where: Condition) -> None:
        """Lets this thread's next bulk copies see what it has waited for in global memory."""

    # Any other block. A wait that outlasts `Grid.max_polls` fails the launch.

    @abc.abstractmethod
    def atomic_add(self, counter: Global, amount: int, where: Condition) -> Value:
        """Adds to `counter`, and returns what it held."""

    @abc.abstractmethod
    def arrive(self, counter: Global, where: Condition) -> None:
        """Adds one to `counter`, once the writes that this thread has seen are visible to all."""

    @abc.abstractmethod
    def wait_for_count(self, counter: Global, total: Index, where: Condition) -> None:
        """Waits for `total` arrivals, and sees their writes. The whole warp calls it."""

    @abc.abstractmethod
    def store_packets(self, target: Global, words: Sequence[Value]) -> None:
        """Writes one or two of the packets that `across_blocks.py` describes."""

    @abc.abstractmethod
    def poll_packets(self, sources: Sequence[Global], tag: Value) -> list[Value]:
        """Reads two packets at each source until all have this tag. The whole warp calls it."""

    # Arithmetic

    @abc.abstractmethod
    def opaque(self, mask: Index) -> Value:
        """A constant that ptxas can't see. A mask that tests a bit must be one.

        ptxas (12.9 to 13.5 at least) joins the tests of a word's bits into one `R2P` instruction,
        which always writes bit k to predicate k. If the tests of two words are in use at once, it
        may drop one of the first word's, and read the second word's bit in its place.
        """

    @abc.abstractmethod
    def keep(self, words: Sequence[Value]) -> None:
        """A use of some words that does nothing. A loop whose `warpgroup_mma` reads them needs one.

        Without it after the loop, ptxas 13.0 may give their registers to other values as soon as
        the first step has read them.
        """

    def has_bit(self, word: Value, mask: int) -> Value:
        return word & self.opaque(mask) != 0

    @abc.abstractmethod
    def mma(
        self, dtype: DTypeLike, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]
    ) -> list[Value]:
        """A warp's `a @ b + c`, with a 16 rows by 8 words, b 8 words by 8 columns, c float32.

        With `g, q = divmod(lane, 4)`, a lane holds `a[g, q], a[g + 8, q], a[g, q + 4],
        a[g + 8, q + 4]`, then `b[q, g], b[q + 4, g]`, and `c[g, 2q], c[g, 2q + 1], c[g + 8, 2q],
        c[g + 8, 2q + 1]`. The type must be one that the target `multiplies`.
        """

    @abc.abstractmethod
    def warpgroup_mma(
        self, dtype: DTypeLike, a: Sequence[Sequence[Value]], b: Shared, c: Sequence[Value]
    ) -> list[Value]:
        """Many `mma` at once, in the four warps of a warpgroup, which read one b together.

        `a` has a fragment for every 8 words of the inner axis, and `c` four values for every 8
        columns. b lies as `[row // 4, column, row % 4]`. It must have come by `bulk_copy`, or have
        been stored before a `fence_stores`. The warps must be in one copy of `specialized` code.
        It needs `Feature.WARPGROUP_MMA`.
        """

    @abc.abstractmethod
    def fence_stores(self) -> None:
        """Lets `warpgroup_mma` see this thread's stores to shared memory, after a barrier."""

    @abc.abstractmethod
    def round_to_tf32(self, words: Sequence[Value]) -> list[Value]:
        """Rounds float32 words to the precision of `mma`, which would otherwise truncate them."""

    @abc.abstractmethod
    def multiply_add(
        self, a: Value, b: Value | float, c: Value | float, *, saturate: bool = False
    ) -> Value:
        """`a * b + c` as one instruction. `saturate` clips it to [0, 1], and turns NaN into 0."""

    def maximum(self, a: Value, b: Value) -> Value:
        """The larger, or NaN if either is. For floats, some targets lack that instruction."""
        if self.target.has(Feature.NAN_MAX) and a.dtype != DOUBLE:
            return program.maximum(a, b)
        return program.where((a > b) | ~(a == a), a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        """The smaller, likewise."""
        if self.target.has(Feature.NAN_MAX) and a.dtype != DOUBLE:
            return program.minimum(a, b)
        return program.where((a < b) | ~(a == a), a, b)

    @abc.abstractmethod
    def approximate(self, name: str, x: Value) -> Value:
        """`tanh`, `exp2`, `log2` or `reciprocal`, as one special-function instruction."""

    @abc.abstractmethod
    def function(self, name: str, *operands: Value) -> Value:
        """The function of floats that `jax.lax` calls `name`, at full precision."""

    @abc.abstractmethod
    def integer(self, name: str, dtype: np.dtype, *operands: Value) -> Value:
        """One of `INTEGER_INSTRUCTIONS`, with a result of this type."""

    @abc.abstractmethod
    def join_halves(self, low: Value, high: Value, upper: bool) -> Value:
        """A word made of the lower halves of two words, or of their `upper` ones."""

    @abc.abstractmethod
    def _pack_pair(self, low: Value, high: Value, dtype: np.dtype) -> Value: ...

    @abc.abstractmethod
    def _unpack_pair(self, word: Value, dtype: np.dtype) -> list[Value]: ...

    def pack(self, values: Sequence[Value], dtype: DTypeLike = FLOAT) -> list[Value]:
        """The words that hold `values` as consecutive elements. A 16-bit type takes float32."""
        dtype = np.dtype(dtype)
        if dtype.itemsize == 8:
            bits = [value.view(LONG) for value in values]
            return [word.astype(WORD) for each in bits for word in (each, each >> 32)]
        if dtype.itemsize == 4:
            return [as_value(value).view(WORD) for value in values]
        pairs = zip(values[::2], values[1::2], strict=True)
        return [self._pack_pair(low, high, dtype) for low, high in pairs]

    def unpack(self, words: Sequence[Value], dtype: DTypeLike = FLOAT) -> list[Value]:
        """The elements of `dtype` that `words` hold. Those of 16 bits come as float32."""
        dtype = np.dtype(dtype)
        if dtype.itemsize == 8:
            wide = [word.astype(LONG) for word in words]
            pairs = zip(wide[::2], wide[1::2], strict=True)
            return [(low & 0xFFFFFFFF | high << 32).view(dtype) for low, high in pairs]
        if dtype.itemsize == 4:
            return [word.view(dtype) for word in words]
        return [value for word in words for value in self._unpack_pair(word, dtype)]


def _check_alike(what: str, *trees: tuple[list[Value], Any]) -> None:
    one, other = (structure.unflatten([x.dtype for x in leaves]) for leaves, structure in trees)
    if one != other:
        raise TypeError(f"{what} have the types {one} and {other}.")
