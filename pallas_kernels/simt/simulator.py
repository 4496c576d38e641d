"""The machine in plain JAX, for testing kernels without a GPU.

All the threads of the grid run in lockstep: a value is a vector with one entry a thread. That
checks a kernel's arithmetic and addressing, but not its races, which lockstep can't have. Memory
starts as NaN. An access out of bounds or out of line, or a wait that would never end, is a fault,
and turns every result into NaN or -1. Float32 products are exact rather than TF32.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.simt.launch import Grid
from pallas_kernels.simt.machine import (
    WARP,
    Buffer,
    Carry,
    Condition,
    Global,
    Index,
    Machine,
    Shared,
    Value,
)

_SHARED = -1  # shared memory comes after the buffers
_UNDEFINED = -1  # a NaN in every float type


def run(
    body: Callable[..., None],
    grid: Grid,
    inputs: list[jax.Array],
    updated: list[jax.Array],
    outputs: list[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Simulates `body(machine, buffers)`, and returns the `updated` arrays and the `outputs`."""
    arrays = [*inputs, *updated, *outputs]
    buffers = [Buffer(i, x.shape, np.dtype(x.dtype)) for i, x in enumerate(arrays)]
    memory = [lax.bitcast_convert_type(x, _bits(x.dtype)).ravel() for x in (*inputs, *updated)]
    memory += [jnp.full(x.size, _UNDEFINED, _bits(x.dtype)) for x in outputs]
    memory.append(jnp.full(grid.blocks * max(grid.shared_words, 1), _UNDEFINED, jnp.int32))
    machine = Simulator(grid, memory)
    body(machine, buffers)

    def result(buffer: Buffer) -> jax.Array:
        bits = jnp.where(machine.fault.any(), _UNDEFINED, machine.memory[buffer.handle])
        return lax.bitcast_convert_type(bits, buffer.dtype).reshape(buffer.shape)

    return [result(buffer) for buffer in buffers[len(inputs) :]]


class Simulator(Machine):
    """Runs each instruction for all threads at once.

    A barrier's first word counts the words that it still expects.
    """

    def __init__(self, grid: Grid, memory: list[jax.Array]) -> None:
        self.grid, self.memory = grid, memory
        self.block, self.thread = divmod(jnp.arange(grid.blocks * grid.threads), grid.threads)
        self.running = jnp.ones(self.thread.shape, bool)
        self.fault = ~self.running

    def _each(self, values: Any) -> Any:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, self.thread.shape), values)

    def _locate(
        self, address: Global | Shared, size: int, where: Condition, block: Value | None = None
    ) -> tuple[int, jax.Array]:
        """Which memory holds `size` bytes at `address`, and where: past its end for idle threads."""
        if isinstance(address, Shared):
            handle, columns = _SHARED, self.grid.shared_words
            row, column = self.block if block is None else block, address.index + address.offset
        else:
            handle, columns = address.buffer.handle, address.buffer.shape[-1]
            row, column = address.row, address.column + address.offset
        memory = self.memory[handle]
        count = size // memory.dtype.itemsize
        start = self._each(row * columns + column)
        aligned = start % (math.gcd(size, 16) // memory.dtype.itemsize) == 0
        inside = (column >= 0) & (column + count <= columns) & (start >= 0) & (start < memory.size)
        active = self.running & where
        self.fault |= active & ~(aligned & inside)
        return handle, jnp.where(active, start, memory.size)[:, None] + jnp.arange(count)[None]

    def _read(self, source: Global | Shared, words: int, where: Condition) -> jax.Array:
        handle, indices = self._locate(source, 4 * words, where)
        bits = self.memory[handle].at[indices].get(mode="fill", fill_value=0)
        if bits.dtype == jnp.int32:
            return bits
        return lax.bitcast_convert_type(bits.reshape(-1, words, 2), jnp.int32)

    def _write(
        self, target: Global | Shared, words: jax.Array, where: Condition, block: Any = None
    ) -> None:
        handle, indices = self._locate(target, 4 * words.shape[1], where, block)
        bits = lax.bitcast_convert_type(words, self.memory[handle].dtype).reshape(indices.shape)
        self.memory[handle] = self.memory[handle].at[indices].set(bits, mode="drop")

    def _add(
        self, target: Global | Shared, amount: int, where: Condition, block: Any = None
    ) -> None:
        handle, indices = self._locate(target, 4, where, block)
        self.memory[handle] = self.memory[handle].at[indices].add(amount, mode="drop")

    def _require_whole(self, threads: int) -> None:
        groups = self.running.reshape(-1, threads)
        self.fault |= (groups != groups[:, :1]).ravel()

    def _matrix(self, values: Sequence[Value]) -> jax.Array:
        return jnp.stack(self._each(list(values)), axis=1)

    def loop(self, steps: Index, body: Callable[[Value, Carry], Carry], carry: Carry) -> Carry:
        def step(index: Value, state: Any) -> Any:
            self.memory, self.fault, carry = state
            more = True if isinstance(steps, int) else index < steps
            carry = self.when(more, lambda: body(index, carry), carry)
            return self.memory, self.fault, self._each(carry)

        most = steps if isinstance(steps, int) else jnp.where(self.running, steps, 0).max()
        state = self.memory, self.fault, self._each(carry)
        self.memory, self.fault, carry = lax.fori_loop(0, most, step, state)
        return carry

    def unrolled(
        self, items: Sequence[Any], body: Callable[[Any, Carry], tuple[Carry, Any]], carry: Carry
    ) -> tuple[Carry, list[Any]]:
        """A loop after all, which compiles faster."""

        def step(state: Any, item: Any) -> Any:
            self.memory, self.fault, carry = state
            carry, result = self._each(body(item, carry))
            return (self.memory, self.fault, carry), result

        stacked = jax.tree.map(lambda *leaves: jnp.stack(self._each(leaves)), *items)
        state = self.memory, self.fault, self._each(carry)
        (self.memory, self.fault, carry), results = lax.scan(step, state, stacked)
        return carry, [jax.tree.map(operator.itemgetter(i), results) for i in range(len(items))]

    def when(
        self, condition: Condition, body: Callable[[], Carry], otherwise: Carry | None = None
    ) -> Carry:
        if condition is True:
            return body()
        outer, self.running = self.running, self.running & condition
        result = body()
        self.running = outer
        if otherwise is None:
            otherwise = jax.tree.map(jnp.zeros_like, result)
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), result, otherwise)

    def load(self, source: Global | Shared, words: int = 1, where: Condition = True) -> list[Value]:
        return list(jnp.unstack(self._read(source, words, where), axis=1))

    def store(
        self, target: Global | Shared, words: Sequence[Value], where: Condition = True
    ) -> None:
        self._write(target, self._matrix(words), where)

    def load_half(self, source: Global, where: Condition = True) -> Value:
        handle, indices = self._locate(source, 2, where)
        bits = self.memory[handle].at[indices[:, 0]].get(mode="fill", fill_value=0)
        return bits.astype(jnp.int32) & 0xFFFF

    def store_half(self, target: Global, word: Value, where: Condition = True) -> None:
        handle, indices = self._locate(target, 2, where)
        bits = self._matrix([word]).astype(jnp.int16)
        self.memory[handle] = self.memory[handle].at[indices].set(bits, mode="drop")

    def accumulate(self, target: Shared, amount: Value, where: Condition = True) -> None:
        handle, indices = self._locate(target, 4, where)
        amounts = self._matrix([amount])
        self.memory[handle] = self.memory[handle].at[indices].add(amounts, mode="drop")

    def copy_async(
        self, target: Shared, source: Global, words: int = 1, where: Condition = True
    ) -> None:
        self._write(target, self._read(source, words, where), where)

    def commit_copies(self) -> None:
        """Copies are done as soon as they start."""

    def wait_for_copies(self, pending: int) -> None:
        """Copies are done as soon as they start."""

    def shuffle(self, value: Value, lane: Index) -> Value:
        self._require_whole(WARP)
        value, lane = (x.reshape(-1, WARP) for x in self._each([value, lane % WARP]))
        return jnp.take_along_axis(value, lane, axis=1).ravel()

    def sync_warp(self) -> None:
        """A warp's threads are always together."""

    def sync_block(self) -> None:
        self._require_whole(self.grid.threads)

    def sync_cluster(self) -> None:
        self.sync_block()

    def init_barrier(self, barrier: Shared, where: Condition) -> None:
        self.store(barrier, [jnp.int32(0)] * 2, where)

    def expect(self, barrier: Shared, words: int, where: Condition) -> None:
        self._add(barrier, words, where)

    def wait(self, barrier: Shared, phase: Value) -> None:
        [missing] = self.load(barrier)
        self.fault |= missing != 0

    def send(self, peer: Index, target: Shared, words: Sequence[Value], barrier: Shared) -> None:
        self.fault |= self.running & (peer >= self.grid.cluster)
        block = self.block - self.block % self.grid.cluster + peer
        self._write(target, self._matrix(words), True, block)
        self._add(barrier, -len(words), True, block)

    def fetch(
        self, target: Shared, source: Global, words: int, barrier: Shared, where: Condition
    ) -> None:
        # Every thread of a block names the same addresses, so they can share the copy out.
        wanted = (self.running & where).reshape(self.grid.blocks, -1).any(axis=1)[self.block]
        per_word = 4 // source.buffer.dtype.itemsize

        def copy(part: Value, _: None) -> None:
            word = 4 * (part * self.grid.threads + self.thread)
            self.copy_async(target + word, source + word * per_word, 4, wanted & (word < words))

        self.loop(-(-words // (4 * self.grid.threads)), copy, None)
        self._add(barrier, -words, where)

    def take_ticket(self, counter: Global, where: Condition) -> Value:
        [before] = self.load(counter, 1, where)
        self._add(counter, 1, where)
        return before + lax.cumsum((self.running & where).astype(jnp.int32), reverse=True) - 1

    def meet(self, counter: Global, total: Value, where: Condition) -> None:
        self._add(counter, 1, where)
        [count] = self.load(counter, 1, where)
        self.fault |= self.running & where & (count != total)

    def mma(
        self, dtype: DTypeLike, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]
    ) -> list[Value]:
        def elements(words: Sequence[Value]) -> jax.Array:
            return lax.bitcast_convert_type(self._matrix(words), dtype).astype(jnp.float32)

        self._require_whole(WARP)
        warps = self.thread.size // WARP
        left = elements(a).reshape(warps, 8, 4, 2, 2, -1)  # g, q, half of k, half of the rows
        right = elements(b).reshape(warps, 8, 4, 2, -1)  # column, q, half of k
        product = jnp.einsum("wgqkre,wnqke->wgnr", left, right, precision="highest")
        product = product.reshape(warps, 8, 4, 2, 2).swapaxes(3, 4).reshape(-1, 4)
        return list(jnp.unstack(self._matrix(c) + product, axis=1))

    def round_to_tf32(self, words: Sequence[Value]) -> list[Value]:
        return list(words)

    def multiply_add(
        self, a: Value, b: Value | float, c: Value | float, *, saturate: bool = False
    ) -> Value:
        result = lax.optimization_barrier(a * b + c)  # or XLA would fold `c` into later sums
        return jnp.where(result > 0, jnp.minimum(result, 1), 0) if saturate else result

    def approximate(self, name: str, x: Value) -> Value:
        return getattr(jnp, name)(x)

    def function(self, name: str, *operands: Value) -> Value:
        return getattr(lax, name)(*self._each(operands))

    def _pack_pair(self, low: Value, high: Value, dtype: np.dtype) -> Value:
        return lax.bitcast_convert_type(self._matrix([low, high]).astype(dtype), jnp.int32)

    def _unpack_pair(self, word: Value, dtype: np.dtype) -> list[Value]:
        return list(jnp.unstack(lax.bitcast_convert_type(word, dtype).astype(jnp.float32), axis=-1))


def _bits(dtype: DTypeLike) -> np.dtype:
    return np.dtype(f"int{8 * np.dtype(dtype).itemsize}")
