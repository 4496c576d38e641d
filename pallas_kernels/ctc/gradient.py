"""Third launch: the gradient, which is the softmax minus the occupancy of each class.

A warp owns one tile of one frame, which it reads once and writes once. Meanwhile its lanes add the
occupancies of equal labels into a counter for each class, in the warp's own shared memory. These
are integers, so the order of the additions can't change the result. The blank has what is left.
"""

import dataclasses
import functools
import math
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.ctc import logits
from pallas_kernels.ctc.problem import CERTAIN, Array, Problem, Row
from pallas_kernels.ctc.softmax import below_peak
from pallas_kernels.ctc.tiling import Tiling
from pallas_kernels.ctc.warp import across_warp, lane_of, warp_of
from pallas_kernels.simt import (
    WARP,
    WARPGROUP,
    Buffer,
    Grid,
    Machine,
    Shared,
    Value,
    launch,
    split_index,
)

_WARPS = WARPGROUP // WARP
_MOST_LABELS_IN_FLIGHT = 8  # for each lane


class Residuals(NamedTuple, Generic[Array]):
    """What the first two launches leave for this one."""

    loss: Array  # [B]
    softmax: Array  # [B, T, 2]
    occupancy: Array  # [B, T, width]


def write_gradient(
    problem: Problem[jax.Array],
    residuals: Residuals[jax.Array],
    d_loss: jax.Array,
    tiling: Tiling,
    *,
    blank_id: int,
) -> jax.Array:
    """The gradient of the logits: exactly zero in padding, in impossible rows and at -inf."""
    batch, frames, classes = problem.logits.shape
    warps = batch * frames * math.ceil(classes / tiling.tile)
    grid = Grid("ctc_gradient", math.ceil(warps / _WARPS), WARPGROUP, _WARPS * tiling.tile)
    gradient = jax.ShapeDtypeStruct(problem.logits.shape, problem.logits.dtype)
    kernel = functools.partial(_kernel, tiling, blank_id)
    return launch(kernel, grid, inputs=(problem, residuals, d_loss), outputs=gradient)[0]


def _kernel(
    tiling: Tiling,
    blank_id: int,
    machine: Machine,
    inputs: tuple[Problem[Buffer], Residuals[Buffer], Buffer],
    gradient: Buffer,
    _: None,
) -> None:
    problem, residuals, d_loss = inputs
    batch, frames, classes = problem.logits.shape
    tiles, warp = math.ceil(classes / tiling.tile), warp_of(machine)
    # Spare warps of the last block repeat the last tile.
    work = jnp.minimum(machine.block * _WARPS + warp, batch * frames * tiles - 1)
    frame, index = split_index(work, tiles)
    row = Row(machine, problem, split_index(frame, frames)[0])
    [loss] = machine.unpack(machine.load(residuals.loss.at(0, row.index)))
    [weight] = machine.unpack(machine.load(d_loss.at(0, row.index)))
    peak, scale = machine.unpack(machine.load(residuals.softmax.at(frame), 2))
    live = (frame - row.start < row.frames) & ~(loss == np.inf)
    weight = jnp.where(loss >= 0, weight, np.nan)

    tile = logits.Tile(machine, tiling, problem.logits, frame, index * tiling.tile)
    loaded = tile.load(live)
    counters = Shared(warp * tiling.tile)
    own, words = counters + lane_of(machine) * tiling.vector, min(4, tiling.vector)

    def clear(vector: int, _: None) -> tuple[None, None]:
        for i in range(0, tiling.vector, words):
            machine.store(own + vector + i, [jnp.int32(0)] * words)
        return None, None

    def write(item: Any, _: None) -> tuple[None, None]:
        vector, raw = item
        parts = (machine.load(own + vector + i, words) for i in range(0, tiling.vector, words))
        counts = [count for part in parts for count in part]
        values = []
        for logit, count in zip(tile.decode(raw), counts, strict=True):
            value = below_peak(machine, logit, peak) * scale - count.astype(jnp.float32) * (
                1 / CERTAIN
            )
            values.append(jnp.where(live & ~(logit == -np.inf), weight * value, 0.0))
        source, inside = tile.locate(vector)
        logits.store(machine, dataclasses.replace(source, buffer=gradient), values, inside)
        return None, None

    machine.unrolled(tile.vectors, clear, None)
    machine.sync_warp()
    _count(tile, row, residuals.occupancy, counters, blank_id, live)
    machine.sync_warp()
    machine.unrolled(list(zip(tile.vectors, loaded, strict=True)), write, None)


def _count(
    tile: logits.Tile, row: Row, occupancy: Buffer, counters: Shared, blank_id: int, live: Value
) -> None:
    """Adds the occupancy of each of the tile's classes to its counter."""
    machine, lane = tile.machine, lane_of(tile.machine)
    backwards = tile.frame - row.start >= row.middle
    batch = WARP * min(_MOST_LABELS_IN_FLIGHT, math.ceil(occupancy.shape[-1] / WARP))

    def read(position: Value, _: None) -> tuple[None, tuple[Value, Value]]:
        real = position < row.labels
        column = jnp.where(backwards, row.labels - position, position + 1)
        [amount] = machine.load(occupancy.at(tile.frame, column), 1, real)
        return None, (row.label(position, real), amount)

    def add(item: tuple[Value | int, Value], total: Value) -> tuple[Value, None]:
        label, amount = item
        place = label - tile.start
        inside = (place >= 0) & (place < tile.tiling.tile)
        machine.accumulate(counters + place, amount, inside & (amount != 0))
        return total + amount, None

    def add_batch(index: Value, total: Value) -> Value:
        positions = [index * batch + lane + i for i in range(0, batch, WARP)]
        return machine.unrolled(machine.unrolled(positions, read, None)[1], add, total)[0]

    batches = jnp.where(live, split_index(row.labels + (batch - 1), batch)[0], 0)
    total = across_warp(machine, jnp.add, machine.loop(batches, add_batch, jnp.int32(0)))
    add((blank_id, jnp.where(lane == 0, CERTAIN - total, 0)), total)
