"""Adds up the partial sums of all of a layer's gradients in one launch.

XLA would take a launch or two for each gradient, and a small layer's call is mostly its launches.
A block owns a strip of one array's columns. Its threads each add up some of the parts, and then
their sums meet in shared memory, always in the same order. Padding is left out as they are stored.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.arithmetic import total
from pallas_kernels.recurrence.host.columns import take
from pallas_kernels.recurrence.host.weight_sets import over_weight_sets
from pallas_kernels.recurrence.ir.operations import FLOAT, INTEGER
from pallas_kernels.recurrence.planning.problem import ceil_div
from pallas_kernels.simt import Buffer, Grid, Machine, Shared, Value, split_index

_THREADS = 512
_IN_FLIGHT = 8  # loads of a thread
_MOST_TURNS = 8  # of so many loads. With more parts, XLA's two launches are faster.
_MOST_COPIED = 2**18  # entries that only lose their padding. With more, a launch hardly counts.
_NOWHERE = -(2**30)  # the place of padding, which stays negative if another is added


class PartialSums(NamedTuple):
    """`parts` is `[parts, rows, columns]`, and its sum over that axis is wanted in `dtype`.

    `rows` and `columns` are False at padding, which the sum is to lack.
    """

    parts: jax.Array
    dtype: np.dtype
    rows: np.ndarray
    columns: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.rows.sum()), int(self.columns.sum())

    @property
    def is_padded(self) -> bool:
        return self.shape != self.parts.shape[1:]


def add_up(sums: Sequence[PartialSums]) -> list[jax.Array]:
    """The sums. XLA takes those that the kernel can't, and one that would be alone in it."""
    own = {index: each for index, each in enumerate(sums) if _suits_the_kernel(each)}
    found = {}
    if len(own) > 1:
        flat = [each.parts.reshape(len(each.parts), -1) for each in own.values()]
        launch = functools.partial(_launch, list(own.values()))
        found = dict(zip(own, over_weight_sets(launch, flat), strict=True))
    return [
        found[index].reshape(each.shape) if index in found else _add_in_xla(each)
        for index, each in enumerate(sums)
    ]


def _add_in_xla(sums: PartialSums) -> jax.Array:
    whole = sums.parts.sum(axis=0).astype(sums.dtype)
    return take(take(whole, np.flatnonzero(sums.columns)), np.flatnonzero(sums.rows), axis=0)


def _suits_the_kernel(sums: PartialSums) -> bool:
    count, columns = len(sums.parts), math.prod(sums.parts.shape[1:])
    is_done = count == 1 and sums.dtype == FLOAT and (columns > _MOST_COPIED or not sums.is_padded)
    has_types = sums.parts.dtype == FLOAT and sums.dtype.itemsize in (2, 4)
    has_size = columns % 2 == 0 and 0 < columns < 2**30
    return has_types and has_size and not is_done and count <= _THREADS * _IN_FLIGHT * _MOST_TURNS


@dataclasses.dataclass(frozen=True)
class _Strips:
    """How one array, of `[sets, parts, columns]`, is shared out.

    Attributes:
        width: How many of the columns make one row of the sum.
        vector: The neighbouring columns that a thread owns.
        depth: The threads of a block that share those columns.
    """

    width: int
    sets: int
    parts: int
    columns: int

    @property
    def vector(self) -> int:
        return math.gcd(self.columns, 4)

    @property
    def depth(self) -> int:
        return min(_THREADS, 1 << (ceil_div(self.parts, _IN_FLIGHT) - 1).bit_length())

    @property
    def blocks_a_set(self) -> int:
        return ceil_div(self.columns // self.vector, _THREADS // self.depth)


def _launch(sums: Sequence[PartialSums], arrays: list[jax.Array]) -> list[jax.Array]:
    pairs = list(zip(arrays, sums, strict=True))
    strips = [_Strips(len(each.columns), *x.shape) for x, each in pairs]
    starts = np.cumsum([0, *(each.sets * each.blocks_a_set for each in strips)]).tolist()

    def body(gpu: Machine, inputs: Any, targets: list[Buffer], _: None) -> None:
        for index, arguments in enumerate(zip(strips, *inputs, targets, strict=True)):
            start, end = starts[index : index + 2]
            add = functools.partial(_add_strip, gpu, gpu.block - start, *arguments)
            gpu.when((gpu.block >= start) & (gpu.block < end), add)

    tables = [_places(each) if each.is_padded else None for each in sums]
    outputs = [
        jax.ShapeDtypeStruct((len(x), math.prod(each.shape)), each.dtype) for x, each in pairs
    ]
    grid = Grid("partial_sums", starts[-1], _THREADS, shared_words=4 * _THREADS)
    return simt.launch(body, grid, inputs=(arrays, tables), outputs=outputs)[0]


def _places(sums: PartialSums) -> jax.Array:
    """Where each column lies in its row, and then where each row starts, once padding is gone.

    They form one table, as XLA would spend a launch on computing one that only counts.
    """
    places = np.concatenate([sums.columns.cumsum() - 1, (sums.rows.cumsum() - 1) * sums.shape[1]])
    is_real = np.concatenate([sums.columns, sums.rows])
    return jnp.asarray(np.where(is_real, places, _NOWHERE), jnp.int32)


def _look_up(gpu: Machine, table: Buffer, width: int, entry: Value, where: Value) -> list[Value]:
    """The two terms of an entry's place. Adding them at once would hold up the parts' loads."""
    row, column = split_index(entry, width)
    return [gpu.load(table.at(0, x), 1, where)[0].view(INTEGER) for x in (column, width + row)]


def _add_strip(
    gpu: Machine,
    block: Value,
    strips: _Strips,
    source: Buffer,
    table: Buffer | None,
    target: Buffer,
) -> None:
    vector, depth, across = strips.vector, strips.depth, _THREADS // strips.depth
    weight_set, strip = split_index(block, strips.blocks_a_set)
    first_part, place = split_index(gpu.thread, across)
    column = (strip * across + place) * vector
    inside = column < strips.columns
    stores = inside & (first_part == 0)
    entries = [column + each for each in range(vector)]
    places = [_look_up(gpu, table, strips.width, x, stores) for x in entries] if table else []

    def added(terms: Sequence[Sequence[Value]]) -> list[Value]:
        return [total(each) for each in zip(*terms, strict=True)]

    def add_parts(turn: Value, sums: list[Value]) -> list[Value]:
        count = min(_IN_FLIGHT, strips.parts)
        parts = [first_part + (turn * _IN_FLIGHT + each) * depth for each in range(count)]
        loads = [
            gpu.load(
                source.at(weight_set * strips.parts + part, column),
                vector,
                inside & (part < strips.parts),
            )
            for part in parts
        ]
        return added([sums, *map(gpu.unpack, loads)])

    turns = ceil_div(strips.parts, depth * _IN_FLIGHT)
    sums, own = gpu.loop(turns, add_parts, [simt.float32(0)] * vector), Shared(4 * gpu.thread)
    while depth > 1:
        fan_in = min(depth, _IN_FLIGHT)
        gpu.store(own, gpu.pack(sums), first_part < depth)
        gpu.sync_block()
        depth //= fan_in
        others = [own + 4 * across * depth * each for each in range(1, fan_in)]
        loads = [gpu.load(other, vector, first_part < depth) for other in others]
        sums = added([sums, *map(gpu.unpack, loads)])
    if not table:
        gpu.store(target.at(weight_set, column), gpu.pack(sums, target.dtype), stores)
    for entry, value in zip(map(total, places), sums, strict=False):
        address, is_real = target.at(weight_set, entry), stores & (entry >= 0)
        if target.dtype.itemsize == 2:
            gpu.store_half(address, gpu.pack([value, value], target.dtype)[0], is_real)
        else:
            gpu.store(address, gpu.pack([value]), is_real)
