"""What each of the machine's instructions does, for all the threads of a grid at once."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from pallas_kernels.simt.grid import Grid
from pallas_kernels.simt.machine import WARP, WARPGROUP, Buffer
from pallas_kernels.simt.simulator.faults import forbid
from pallas_kernels.simt.simulator.shared import SharedState

Vector = Any  # an entry for each thread, or one scalar for all
Body = Callable[..., list[Vector]]


def convert(x: Vector, dtype: np.dtype) -> Vector:
    """From a float to an integer, a GPU saturates."""
    if x.dtype.kind != "f" or dtype.kind == "f":
        return x.astype(dtype)
    limits, x = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
    return np.where(x >= limits.max, dtype.type(limits.max), x.clip(limits.min).astype(dtype))


def _unsigned(x: Vector) -> Vector:
    return x.astype(f"u{x.dtype.itemsize}")


_OF_UNSIGNED: dict[str, Callable[..., Vector]] = {
    "shift_left": np.left_shift,
    "shift_right_logical": np.right_shift,
    "population_count": np.bitwise_count,
    "unsigned_div": np.floor_divide,
    "unsigned_rem": np.remainder,
    "unsigned_to_float": np.positive,
}
_FUNCTIONS = {
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
}


class Address(NamedTuple):
    """A `Global`, with its buffer's number; or a `Shared`, with neither buffer nor row."""

    buffer: int | None
    row: Vector
    column: Vector
    offset: int


class Threads:
    """The state of one launch. Its methods are `Machine`'s, on vectors."""

    def __init__(self, grid: Grid, buffers: Sequence[Buffer], memory: list[np.ndarray]) -> None:
        """`memory` has the bytes of each buffer."""
        self._grid, self._buffers, self._memory = grid, buffers, memory
        self._shared = SharedState(grid)
        self._all = np.arange(grid.blocks * grid.threads, dtype=np.int32)
        self._running = np.ones(len(self._all), bool)
        self._unfenced = np.zeros(len(self._all), bool)
        self._turns = np.zeros((grid.blocks, 15), np.int32)
        self.block, self.thread = np.divmod(self._all, grid.threads)

    # Control

    def finish(self) -> None:
        unmatched = self._turns[self.block] != 0
        forbid(unmatched, self._all, "is in a block that doesn't take as many turns as it passes")

    def loop(self, steps: Vector, body: Body, *first: Vector) -> list[Vector]:
        threads, carry = self._active(), list(first)
        counts, first_lane = _of(threads, steps), _of(threads - threads % WARP, steps)
        forbid(counts != first_lane, threads, "loops {} times, but its warp {}", counts, first_lane)
        for step in np.arange(counts.max(), dtype=np.int32):
            carry = self.branch(step < steps, functools.partial(body, step, *carry), carry.copy)
        return carry

    def branch(self, condition: Vector, body: Body, otherwise: Body) -> list[Vector]:
        """`otherwise` only gives values, and has no instructions."""
        outer, inner = self._running, self._running & condition
        if not inner.any():
            return otherwise()
        self._running = inner
        result = body()
        self._running = outer
        if np.array_equal(inner, outer):
            return result
        return [np.where(inner, new, old) for new, old in zip(result, otherwise(), strict=True)]

    # Memory

    def load(self, source: Address, words: int, where: Vector) -> list[Vector]:
        threads = self._active(where)
        return self._spread(threads, self._read(threads, source, words))

    def store(self, target: Address, words: Sequence[Vector], where: Vector) -> None:
        threads = self._active(where)
        values = _columns(threads, words)
        if target.buffer is None:
            self._shared.write(threads, self._words(threads, target, len(words)), values)
        else:
            memory, indices = self._locate(threads, target, len(words), writing=True)
            memory[indices] = values

    def load_half(self, source: Address, where: Vector) -> list[Vector]:
        threads = self._active(where)
        memory, indices = self._locate(threads, source, 1, np.uint16)
        return self._spread(threads, memory[indices])

    def store_half(self, target: Address, word: Vector, where: Vector) -> None:
        threads = self._active(where)
        memory, indices = self._locate(threads, target, 1, np.uint16, writing=True)
        memory[indices] = _columns(threads, [word])

    def accumulate(self, target: Address, amount: Vector, where: Vector) -> None:
        threads = self._active(where)
        self._shared.add(threads, self._words(threads, target, 1), _columns(threads, [amount]))

    def copy_async(self, target: Address, source: Address, words: int, where: Vector) -> None:
        threads = self._active(where)
        values = self._read(threads, source, words)
        self._shared.copy(threads, self._words(threads, target, words), values)

    def commit_copies(self) -> None:
        self._shared.commit_copies(self._active())

    def wait_for_copies(self, pending: int) -> None:
        self._shared.wait_for_copies(self._active(), pending)

    # Other threads

    def shuffle(self, value: Vector, lane: Vector) -> Vector:
        self._check_together(WARP, "shuffle")
        return _of((self._all & -WARP) + (lane & WARP - 1), value)

    def sync(self, size: int, name: str) -> None:
        self._check_together(size, name)
        self._shared.races.synchronize(self._active(), size)

    def count_turn(self, turn: Vector, change: int, where: Vector) -> None:
        """In lockstep a turn is taken before it is passed, so the two are only counted."""
        threads = self._active(where)
        np.add.at(self._turns, (self.block[threads], _of(threads, turn)), change)
        unmatched = abs(self._turns[self.block]) > WARPGROUP
        forbid(unmatched, self._all, "is in a block that passes or takes a turn twice in a row")

    def init_barrier(self, barrier: Address, where: Vector, arrivals: int) -> None:
        threads = self._active(where)
        self._shared.init_barrier(threads, self._words(threads, barrier, 2), arrivals)

    def expect_tx(self, barrier: Address, words: int, where: Vector) -> None:
        threads = self._active(where)
        self._shared.expect(threads, self._words(threads, barrier, 2)[:, 0], words)

    def wait(self, barrier: Address, phase: Vector) -> None:
        threads = self._active()
        self._shared.wait(threads, self._words(threads, barrier, 2)[:, 0], _of(threads, phase))

    def st_async(
        self, peer: Vector, target: Address, words: Sequence[Vector], barrier: Address
    ) -> None:
        threads, cluster = self._active(), self._grid.cluster
        peers = _of(threads, peer)
        forbid((peers < 0) | (peers >= cluster), threads, "sends to block {}, out of bounds", peers)
        blocks = self.block[threads] // cluster * cluster + peers
        targets = self._words(threads, target, len(words), blocks)
        barriers = self._words(threads, barrier, 2, blocks)[:, 0]
        self._shared.deliver(threads, targets, _columns(threads, words), barriers)

    def bulk_copy(
        self, target: Address, source: Address, words: int, barrier: Address, where: Vector
    ) -> None:
        threads = self._active(where)
        forbid(_of(threads, words % 4 != 0), threads, f"copies {words} words, not a multiple of 4")
        forbid(self._unfenced[threads], threads, "starts a bulk copy with no fence since its wait")
        targets, barriers = self._words(threads, target, words), self._words(threads, barrier, 2)
        self._shared.deliver(threads, targets, self._read(threads, source, words), barriers[:, 0])

    def fence_bulk_copies(self, where: Vector) -> None:
        self._unfenced[self._active(where)] = False

    def atomic_add(self, counter: Address, amount: int, where: Vector) -> list[Vector]:
        threads = self._active(where)[::-1]  # blocks needn't start in order
        memory, indices = self._locate(threads, counter, 1, writing=True)
        before = np.empty_like(indices)
        for turn, index in enumerate(indices):
            before[turn] = memory[index]
            memory[index] += amount
        return self._spread(threads, before)

    def wait_for_count(self, counter: Address, total: Vector, where: Vector) -> None:
        self._check_together(WARP, "wait_for_count")
        threads = self._active(where)
        counts, totals = self._read(threads, counter, 1)[:, 0], _of(threads, total)
        forbid(counts != totals, threads, "waits for a count of {}, and gets {}", totals, counts)
        self._unfenced[threads] = True

    def poll_packets(self, sources: Sequence[Address], tag: Vector) -> list[Vector]:
        self._check_together(WARP, "poll_packets")
        threads = self._active()
        words = np.concatenate([self._read(threads, source, 4) for source in sources], axis=1)
        stale = words[:, 1::2] & 1 != _of(threads, tag)[:, None]
        forbid(stale, threads, "waits for a packet that was never sent")
        return self._spread(threads, words)

    # Arithmetic

    def mma(self, dtype: np.dtype, a: Sequence[Vector], b: Sequence[Vector], c: Any) -> Any:
        def elements(words: Sequence[Vector]) -> np.ndarray:
            return _columns(self._all, words).view(dtype).astype(np.float32)

        self._check_together(WARP, "mma")
        warps = len(self._all) // WARP
        left = elements(a).reshape(warps, 8, 4, 2, 2, -1)  # g, q, half of k, half of the rows
        right = elements(b).reshape(warps, 8, -1)  # column, then q and half of k
        product = np.moveaxis(left, 4, 1).reshape(warps, 16, -1) @ right.mT
        parts = product.reshape(warps, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)
        return [term + part for term, part in zip(c, parts, strict=True)]

    def warpgroup_mma(self, dtype: np.dtype, a: Any, b: Address, c: Any, copy: Vector) -> Any:
        self._check_together(WARPGROUP, "warpgroup_mma")
        threads, columns = self._active(), 2 * len(c)
        for name, value in {"b": b.column, "copy of the code": copy}.items():
            differs = _of(threads, value) != _of(threads & -WARPGROUP, value)
            forbid(differs, threads, f"has another {name} than its warpgroup in warpgroup_mma")
        self._words(threads, b, 4)  # which checks its alignment
        lanes = b._replace(column=b.column + (self.thread & WARP - 1))
        sums = [c[start : start + 4] for start in range(0, len(c), 4)]
        for (step, fragment), tile in itertools.product(enumerate(a), range(len(sums))):
            offsets = (b.offset + 4 * (columns * (2 * step + half) + 8 * tile) for half in (0, 1))
            right = [self.load(lanes._replace(offset=each), 1, True)[0] for each in offsets]
            sums[tile] = self.mma(dtype, fragment, right, sums[tile])
        return sums

    def multiply_add(self, a: Vector, b: Vector, c: Vector, saturate: bool) -> Vector:
        result = (a.astype(np.float64) * b + c).astype(a.dtype)
        return np.minimum(np.fmax(result, 0), 1) if saturate else result

    def function(self, name: str, *operands: Vector) -> Vector:
        return (_FUNCTIONS.get(name) or getattr(np, name))(*operands)

    def integer(self, name: str, dtype: np.dtype, x: Vector, *others: Vector) -> Vector:
        if name == "float_to_unsigned":
            return convert(x, np.dtype(f"u{dtype.itemsize}")).astype(dtype)
        if name == "shift_right_arithmetic":
            return x >> np.minimum(_unsigned(*others), 8 * dtype.itemsize - 1).astype(dtype)
        return _OF_UNSIGNED[name](*map(_unsigned, (x, *others))).astype(dtype)

    def pack_pair(self, low: Vector, high: Vector, dtype: np.dtype) -> Vector:
        return _columns(self._all, [low, high]).astype(dtype).view(np.int32)[:, 0]

    def unpack_pair(self, word: Vector, dtype: np.dtype) -> list[Vector]:
        return list(_columns(self._all, [word]).view(dtype).astype(np.float32).T)

    # Who takes part, and where they point

    def _active(self, where: Vector = True) -> np.ndarray:
        return np.flatnonzero(self._running & where)

    def _check_together(self, size: int, name: str) -> None:
        groups = self._running.reshape(-1, size)
        absent = groups < groups.any(axis=1, keepdims=True)
        forbid(absent.ravel(), self._all, f"diverges from threads that wait for it in {name}")

    def _spread(self, threads: np.ndarray, values: np.ndarray) -> list[Vector]:
        """A vector for each column of `values`, with zeros for the other threads."""
        vectors = np.zeros((values.shape[1], len(self._all)), np.int32)
        vectors[:, threads] = values.T
        return list(vectors)

    def _read(self, threads: np.ndarray, source: Address, words: int) -> np.ndarray:
        if source.buffer is None:
            return self._shared.read(threads, self._words(threads, source, words))
        memory, indices = self._locate(threads, source, words)
        return memory[indices]

    def _words(
        self, threads: np.ndarray, address: Address, count: int, blocks: np.ndarray | None = None
    ) -> np.ndarray:
        """Each thread's `count` words of shared memory, in its own block or in `blocks`."""
        first, size = _of(threads, address.column) + address.offset, self._grid.shared_words
        deed = f"accesses {count} words at shared word {{}} of {size}, "
        forbid((first < 0) | (first > size - count), threads, deed + "out of bounds", first)
        forbid(first & math.gcd(count, 4) - 1 != 0, threads, deed + "misaligned", first)
        blocks = self.block[threads] if blocks is None else blocks
        return (blocks * size + first)[:, None] + np.arange(count)

    def _locate(
        self,
        threads: np.ndarray,
        address: Address,
        count: int,
        unit: Any = np.int32,
        *,
        writing: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """A buffer as an array of `unit`s, and the indices of each thread's `count` of them."""
        assert address.buffer is not None
        buffer, memory = self._buffers[address.buffer], self._memory[address.buffer]
        width, item, size = buffer.shape[-1], buffer.dtype.itemsize, np.dtype(unit).itemsize
        row, base = _of(threads, address.row), _of(threads, address.column).astype(np.int64)
        column = base + address.offset
        start = (row * np.int64(width) + column) * item
        # The hardware takes `base` as unsigned, so no offset brings a negative one back.
        outside = (row | base | column < 0) | (start >= len(memory))
        outside |= column > width - count * size // item
        verb = "writes" if writing else "reads"
        deed = f"{verb} {count * size} bytes at row {{}}, column {{}} of {_describe(buffer)}, "
        if writing and not buffer.writable:
            forbid(_of(threads, True), threads, deed + "which is read-only", row, column)
        forbid(outside, threads, deed + "out of bounds", row, column)
        forbid(
            start & math.gcd(count * size, 16) - 1 != 0, threads, deed + "misaligned", row, column
        )
        units = memory[: len(memory) // size * size].view(unit)
        return units, (start // size)[:, None] + np.arange(count)


def _of(threads: np.ndarray, value: Vector) -> np.ndarray:
    return value[threads] if getattr(value, "ndim", 0) else np.full(len(threads), value)


def _columns(threads: np.ndarray, values: Sequence[Vector]) -> np.ndarray:
    return np.stack([_of(threads, value) for value in values], axis=1)


def _describe(buffer: Buffer) -> str:
    return f"{buffer.dtype.type.__name__}{list(buffer.shape)}"
