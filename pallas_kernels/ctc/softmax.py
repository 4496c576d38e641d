"""First launch: each frame's `peak` and `scale`, with softmax = exp(logit - peak) * scale.

A warp owns a frame and reads it once, a tile at a time. Its lanes meet once, at the end.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.ctc.extended_float import LOG2_E
from pallas_kernels.ctc.logits import Tile
from pallas_kernels.ctc.problem import Problem, Row
from pallas_kernels.ctc.tiling import Tiling
from pallas_kernels.ctc.warp import across_warp, lane_of, warp_of
from pallas_kernels.simt import WARP, WARPGROUP, Buffer, Grid, Machine, Value, launch, split_index

_WARPS = WARPGROUP // WARP


def measure_frames(problem: Problem[jax.Array], tiling: Tiling) -> jax.Array:
    """`[B, T, 2]`: peak and scale. The peak is NaN if the frame holds NaN or +inf."""
    batch, frames, _ = problem.logits.shape
    grid = Grid("ctc_softmax", math.ceil(batch * frames / _WARPS), WARPGROUP, shared_words=0)
    softmax = jax.ShapeDtypeStruct((batch, frames, 2), jnp.float32)
    return launch(functools.partial(_kernel, tiling), grid, inputs=problem, outputs=softmax)[0]


def below_peak(machine: Machine, logit: Value, peak: Value) -> Value:
    """`exp(logit - peak)`."""
    return machine.approximate("exp2", (logit - peak) * LOG2_E)


def _kernel(
    tiling: Tiling, machine: Machine, problem: Problem[Buffer], softmax: Buffer, _: None
) -> None:
    batch, frames, classes = problem.logits.shape
    # Spare warps of the last block repeat the last frame.
    frame = jnp.minimum(machine.block * _WARPS + warp_of(machine), batch * frames - 1)
    row, time = split_index(frame, frames)
    real = time < Row(machine, problem, row).frames

    def add_tile(index: Value, carry: tuple[Value, Value]) -> tuple[Value, Value]:
        earlier_peak, total = carry
        tile = Tile(machine, tiling, problem.logits, frame, index * tiling.tile)
        logits = []
        for vector, words in zip(tile.vectors, tile.load(real), strict=True):
            _, inside = tile.locate(vector)
            logits += [jnp.where(inside, logit, -np.inf) for logit in tile.decode(words)]
        peak = functools.reduce(machine.maximum, logits, earlier_peak)
        added = functools.reduce(jnp.add, [below_peak(machine, logit, peak) for logit in logits])
        return peak, total * below_peak(machine, earlier_peak, peak) + added

    tiles = jnp.where(real, math.ceil(classes / tiling.tile), 0)
    lowest = jnp.float32(np.finfo(np.float32).min)  # finite, so that -inf minus it is no NaN
    lane_peak, total = machine.loop(tiles, add_tile, (lowest, jnp.float32(0)))
    peak = across_warp(machine, machine.maximum, lane_peak)
    total = across_warp(machine, jnp.add, total * below_peak(machine, lane_peak, peak))

    peak = jnp.where(total >= 0, peak, np.nan)
    scale = 1 / jnp.where(total > 0, total, 1.0)
    machine.store(softmax.at(frame), machine.pack([peak, scale]), lane_of(machine) == 0)
