"""Records a kernel as a program in which each instruction is a call to a method of `Threads`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.simt.grid import Grid
from pallas_kernels.simt.machine import (
    WARP,
    Buffer,
    Condition,
    Global,
    Index,
    Machine,
    Shared,
)
from pallas_kernels.simt.program import DOUBLE, FLOAT, WORD, Value, alike, as_value, emit, record
from pallas_kernels.simt.simulator.faults import FaultError
from pallas_kernels.simt.simulator.host_call import host_call
from pallas_kernels.simt.simulator.program import Program
from pallas_kernels.simt.simulator.shared import UNDEFINED
from pallas_kernels.simt.simulator.threads import Address, Threads
from pallas_kernels.target import Feature, Target


def run(
    body: Callable[..., None],
    grid: Grid,
    target: Target,
    inputs: list[jax.Array],
    updated: list[jax.Array],
    outputs: list[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Simulates `body(machine, buffers)`, and returns the `updated` arrays and the `outputs`."""
    arrays: list[Any] = [*inputs, *updated, *outputs]
    buffers = [Buffer(i, x.shape, x.dtype, i >= len(inputs)) for i, x in enumerate(arrays)]
    block, _ = record(lambda *ids: body(Recorder(grid, target, *ids), buffers), [WORD, WORD])
    kernel, defined = Program(block), len(inputs) + len(updated)

    def simulate(memory: list[np.ndarray]) -> None:
        for output in memory[defined:]:
            output.fill(UNDEFINED)
        threads = Threads(grid, buffers, memory)
        try:
            with np.errstate(all="ignore"):
                kernel(
                    {x: x.constant for x in kernel.needs}, threads, threads.thread, threads.block
                )
            threads.finish()
        except FaultError as fault:
            block, thread = divmod(fault.thread, grid.threads)
            message = f"In {grid.name}, thread {thread} of block {block} {fault.deed}."
            raise RuntimeError(message) from None

    return host_call(simulate, inputs, updated, outputs)


class Recorder(Machine):
    """Emits each instruction into the program being recorded."""

    def __init__(self, grid: Grid, target: Target, thread: Value, block: Value) -> None:
        self._grid, self.target, self.thread, self.block = grid, target, thread, block
        self._copy: Condition = True  # which copy of specialized code a thread would be in

    def _require(self, available: bool, instruction: str) -> None:
        if not available:
            raise ValueError(f"{self._grid.name} uses {instruction}, which {self.target} lacks.")

    def _expect(self, like: np.dtype, instruction: str, *operands: Any) -> None:
        """A GPU takes a register's bits as they are, where NumPy would convert their value."""
        for dtype in {as_value(operand).dtype for operand in jax.tree.leaves(operands)}:
            if dtype != like:
                name = self._grid.name
                raise TypeError(f"{name} gives {dtype} to {instruction}, which takes {like}.")

    def _begin_step(self) -> None:
        pass

    def specialized(self, condition: Condition, body: Callable[[Condition], None]) -> None:
        outer, self._copy = self._copy, condition
        super().specialized(condition, body)
        self._copy = outer

    def load(self, source: Global | Shared, words: int = 1, where: Condition = True) -> list[Value]:
        return _emit(Threads.load, [WORD] * words, _address(source), words, where)

    def store(
        self, target: Global | Shared, words: Sequence[Value], where: Condition = True
    ) -> None:
        self._expect(WORD, "store", words)
        _emit(Threads.store, None, _address(target), words, where)

    def load_half(self, source: Global, where: Condition = True) -> Value:
        return _emit(Threads.load_half, WORD, _address(source), where)

    def store_half(self, target: Global, word: Value, where: Condition = True) -> None:
        self._expect(WORD, "store_half", word)
        _emit(Threads.store_half, None, _address(target), word, where)

    def accumulate(self, target: Shared, amount: Value, where: Condition = True) -> None:
        self._expect(WORD, "accumulate", amount)
        _emit(Threads.accumulate, None, _address(target), amount, where)

    def copy_async(
        self, target: Shared, source: Global, words: int = 1, where: Condition = True
    ) -> None:
        _emit(Threads.copy_async, None, _address(target), _address(source), words, where)

    def commit_copies(self) -> None:
        _emit(Threads.commit_copies, None)

    def wait_for_copies(self, pending: int) -> None:
        _emit(Threads.wait_for_copies, None, pending)

    def shuffle(self, value: Value, lane: Index) -> Value:
        self._expect(WORD, "shuffle", lane)
        self._expect(FLOAT if value.dtype.kind == "f" else WORD, "shuffle", value)
        return _emit(Threads.shuffle, value.dtype, value, lane)

    def sync_warp(self) -> None:
        _emit(Threads.sync, None, WARP, "sync_warp")

    def sync_block(self) -> None:
        _emit(Threads.sync, None, self._grid.threads, "sync_block")

    def take_turn(self, turn: Value, where: Condition) -> None:
        _emit(Threads.count_turn, None, turn, -1, where)

    def pass_turn(self, turn: Value, where: Condition) -> None:
        _emit(Threads.count_turn, None, turn, 1, where)

    def sync_cluster(self) -> None:
        self._require(self.target.has(Feature.CLUSTERS), "sync_cluster")
        _emit(Threads.sync, None, self._grid.threads * self._grid.cluster, "sync_cluster")

    def init_barrier(self, barrier: Shared, where: Condition, arrivals: int = 1) -> None:
        # Every other use of a barrier is a fault unless this came first.
        self._require(self.target.has(Feature.CLUSTERS), "init_barrier")
        _emit(Threads.init_barrier, None, _address(barrier), where, arrivals)

    def expect_tx(self, barrier: Shared, words: int, where: Condition) -> None:
        _emit(Threads.expect_tx, None, _address(barrier), words, where)

    def wait(self, barrier: Shared, phase: Value) -> None:
        _emit(Threads.wait, None, _address(barrier), phase)

    def st_async(
        self, peer: Index, target: Shared, words: Sequence[Value], barrier: Shared
    ) -> None:
        self._expect(WORD, "st_async", peer, words)
        _emit(Threads.st_async, None, peer, _address(target), words, _address(barrier))

    def bulk_copy(
        self, target: Shared, source: Global, words: int, barrier: Shared, where: Condition
    ) -> None:
        self._require(self.target.has(Feature.BULK_COPY), "bulk_copy")
        addresses = _address(target), _address(source)
        _emit(Threads.bulk_copy, None, *addresses, words, _address(barrier), where)

    def fence_bulk_copies(self, where: Condition) -> None:
        _emit(Threads.fence_bulk_copies, None, where)

    def atomic_add(self, counter: Global, amount: int, where: Condition) -> Value:
        return _emit(Threads.atomic_add, WORD, _address(counter), amount, where)

    def arrive(self, counter: Global, where: Condition) -> None:
        self.atomic_add(counter, 1, where)

    def wait_for_count(self, counter: Global, total: Index, where: Condition) -> None:
        _emit(Threads.wait_for_count, None, _address(counter), total, where)

    def store_packets(self, target: Global, words: Sequence[Value]) -> None:
        self.store(target, words)

    def poll_packets(self, sources: Sequence[Global], tag: Value) -> list[Value]:
        addresses = [_address(source) for source in sources]
        return _emit(Threads.poll_packets, [WORD] * 4 * len(sources), addresses, tag)

    def opaque(self, mask: Index) -> Value:
        return _emit(lambda _, mask: np.int32(mask), WORD, mask)

    def keep(self, words: Sequence[Value]) -> None:
        """Values are never lost here."""

    def mma(
        self, dtype: DTypeLike, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]
    ) -> list[Value]:
        self._require(self.target.multiplies(dtype), f"mma on {np.dtype(dtype)}")
        self._expect(WORD, "mma", a, b)
        self._expect(FLOAT, "mma", c)
        return _emit(Threads.mma, [FLOAT] * 4, np.dtype(dtype), a, b, c)

    def warpgroup_mma(
        self, dtype: DTypeLike, a: Sequence[Sequence[Value]], b: Shared, c: Sequence[Value]
    ) -> list[Value]:
        self._require(self.target.has(Feature.WARPGROUP_MMA), "warpgroup_mma")
        self._expect(WORD, "warpgroup_mma", a)
        self._expect(FLOAT, "warpgroup_mma", c)
        operands = np.dtype(dtype), a, _address(b), c, self._copy
        return _emit(Threads.warpgroup_mma, [FLOAT] * len(c), *operands)

    def fence_stores(self) -> None:
        self._require(self.target.has(Feature.WARPGROUP_MMA), "fence_stores")

    def round_to_tf32(self, words: Sequence[Value]) -> list[Value]:
        self._require(self.target.has(Feature.TF32), "round_to_tf32")
        self._expect(WORD, "round_to_tf32", words)
        return list(words)

    def multiply_add(
        self, a: Value, b: Value | float, c: Value | float, *, saturate: bool = False
    ) -> Value:
        dtype = DOUBLE if as_value(a).dtype == DOUBLE and not saturate else FLOAT
        self._expect(dtype, "multiply_add", [x for x in (a, b, c) if isinstance(x, Value)])
        return _emit(Threads.multiply_add, dtype, *alike(a, b, c), saturate)

    def approximate(self, name: str, x: Value) -> Value:
        self._expect(FLOAT, name, x)
        return self.function(name, x)

    def function(self, name: str, *operands: Value) -> Value:
        self._expect(DOUBLE if operands[0].dtype == DOUBLE else FLOAT, name, operands)
        return _emit(Threads.function, operands[0].dtype, name, *operands)

    def integer(self, name: str, dtype: np.dtype, *operands: Value) -> Value:
        first = np.dtype(f"{'f' if name.startswith('float') else 'i'}{operands[0].dtype.itemsize}")
        self._expect(WORD if name == "population_count" else first, name, operands[0])
        self._expect(WORD if name.startswith("shift") else first, name, operands[1:])
        return _emit(Threads.integer, dtype, name, dtype, *operands)

    def join_halves(self, low: Value, high: Value, upper: bool) -> Value:
        self._expect(WORD, "join_halves", low, high)
        return (low >> 16 & 0xFFFF) | (high & -0x10000) if upper else (low & 0xFFFF) | high << 16

    def _pack_pair(self, low: Value, high: Value, dtype: np.dtype) -> Value:
        self._expect(FLOAT, "pack", low, high)
        return _emit(Threads.pack_pair, WORD, low, high, dtype)

    def _unpack_pair(self, word: Value, dtype: np.dtype) -> list[Value]:
        self._expect(WORD, "unpack", word)
        return _emit(Threads.unpack_pair, [FLOAT] * 2, word, dtype)


def _emit(method: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """Records `method(threads, *arguments)`, whose results have the types of the pytree `like`."""
    leaves, tree = jax.tree.flatten(arguments)
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Value)]

    def run(threads: Threads, *vectors: Any) -> list[Any]:
        filled = leaves.copy()
        for place, vector in zip(places, vectors, strict=True):
            filled[place] = vector
        return jax.tree.leaves(method(threads, *jax.tree.unflatten(tree, filled)))

    dtypes, results = jax.tree.flatten(like)
    operands = [leaves[place] for place in places]
    return jax.tree.unflatten(results, emit("call", operands, dtypes, run))


def _address(address: Global | Shared) -> Address:
    if isinstance(address, Shared):
        return Address(None, None, address.index, address.offset)
    return Address(address.buffer.handle, address.row, address.column, address.offset)
