"""The launches in order: a checkpoint after each segment, then the backtrace through them all."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.ctc.alignment.backtrace import Place, backtrace
from pallas_kernels.ctc.alignment.checkpoint import (
    first_checkpoint,
    next_checkpoint,
    reaches_the_end,
)
from pallas_kernels.ctc.alignment.tiling import Tiling, unsupported_reason
from pallas_kernels.ctc.problem import Problem, checked

_Progress = tuple[Array, Array]  # a checkpoint, and the frame `[1]` that it stands before


def best_path(
    problem: Problem[Array], *, blank_id: int, tiling: Tiling | None = None
) -> tuple[Array, Array]:
    """Whether any path spells each row's labels, and the best one's column at each frame.

    `problem.logits` holds float32 scores, which are summed as they are. The columns `[B, T]` are n
    on label n, counted from 1, and 0 on a blank, in the padding and in a row with no path.
    """
    logits, tiling = problem.logits, tiling or Tiling()
    reason = unsupported_reason(logits.shape, problem.labels.shape[-1], logits.dtype)
    problem = checked(problem, blank_id, reason)
    batch, frames, _ = logits.shape
    groups, segments = tiling.groups(batch, frames, problem.labels.shape[-1])

    def pass_segment(progress: _Progress, _: None) -> tuple[_Progress, Array]:
        checkpoint, start = progress
        after = next_checkpoint(problem, checkpoint, start, tiling, blank_id=blank_id)
        return (after, start + tiling.segment), checkpoint

    def pass_group(progress: _Progress, _: None) -> tuple[_Progress, _Progress]:
        return lax.scan(pass_segment, progress, length=segments)[0], progress

    def trace_group(end: Place, progress: _Progress) -> tuple[Place, Any]:
        (last, _), checkpoints = lax.scan(pass_segment, progress, length=segments)
        place, columns = backtrace(
            problem, checkpoints, progress[1], end, tiling, blank_id=blank_id
        )
        return place, (reaches_the_end(problem, last), columns)

    progress = first_checkpoint(problem, tiling), jnp.zeros(1, jnp.int32)
    end = Place(problem.label_lengths, jnp.zeros(batch, jnp.int32))
    if groups == 1:
        _, (possible, columns) = trace_group(end, progress)
    else:
        _, starts = lax.scan(pass_group, progress, length=groups)
        _, (reached, by_group) = lax.scan(trace_group, end, starts, reverse=True)
        possible, columns = reached[-1], by_group.swapaxes(0, 1).reshape(batch, -1)

    real = jnp.arange(frames, dtype=jnp.int32)[None] < problem.logit_lengths[:, None]
    return possible, jnp.where(real & possible[:, None], columns[:, :frames], 0)
