"""Forced alignment: the Viterbi path through the lattice of given labels."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jrnn import _checks, _dispatch
from jrnn._logits._arguments import (
    Integers,
    check_frames,
    check_labels,
    check_logits,
    check_wildcard,
)
from jrnn._logits._frames import real_steps, softmax_terms
from jrnn._logits._rows import map_rows
from jrnn._pytrees import exportable
from jrnn.ctc import _fused_viterbi, _viterbi
from jrnn.ctc._tolls import without_tolls

# What the search charges for a vaster toll: enough to keep a label to one frame, and little enough
# that the scores of a thousand such labels stay exact.
_HIGHEST_TOLL = -(2.0**14)


@exportable
class CTCAlignment(NamedTuple):
    """The likeliest path for given labels.

    Attributes:
        path: The class of each frame, int32 `[B, T]`; -1 past the row's end.
        scores: The natural log of the path's probability, `[B]`.
        starts: The first frame of each label, int32 `[B, N]`; -1 in the padding.
        ends: One past the last frame of each label, likewise.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> alignment = jrnn.ctc_align(jnp.eye(3), [1, 2])
        >>> (alignment.ends - alignment.starts).tolist()
        [1, 1]
    """

    path: Array
    scores: Array
    starts: Array
    ends: Array


def ctc_align(
    logits: ArrayLike,
    labels: Integers,
    *,
    logit_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    blank_id: int = 0,
    wildcard_id: int | None = None,
    time_major: bool = False,
    implementation: _dispatch.Implementation | None = None,
) -> CTCAlignment:
    """Finds the likeliest path that spells the labels, and the frames that each label spans.

    Args:
        logits: Scores or log-probabilities `[B, T, V]`, with any number of batch axes.
        labels: Integers `[B, N]`, each a class other than the blank.
        logit_lengths: The number of real frames in each row, `[B]`. None means T.
        label_lengths: The number of real labels in each row, `[B]`. None means N.
        blank_id: The blank's class. A negative one counts from the end.
        wildcard_id: A label that stands for untranscribed sound, V or more. It takes one or more
            frames, scores 0 at each, and shows in the path as this number.
        time_major: Whether `logits` is `[T, B, V]`. `labels` and the results stay batch-major.
        implementation: `"scan"`, `"pallas"` (the kernel), or None to let jrnn choose. Both find the
            same path.

    Returns:
        `.path [B, T]`, `.scores [B]`, and `.starts` and `.ends [B, N]`, the end exclusive. Integers
        are padded with -1. Where no path spells the labels, the score is -inf and all integers are
        -1. With a NaN in a real frame, or a bad traced length or label, the score is NaN.

    Raises:
        ShapeError: If the shapes don't agree.
        ValueError: If a concrete length or label is out of range, or a label is the blank.
        UnsupportedError: If `implementation="pallas"` can't serve the call.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> logits = jax.nn.one_hot(jnp.array([[0, 1, 1, 0, 2]]), 3)
        >>> alignment = jrnn.ctc_align(logits, [[1, 2]])
        >>> alignment.path.tolist(), alignment.starts.tolist(), alignment.ends.tolist()
        ([[0, 1, 1, 0, 2]], [[1, 4]], [[3, 5]])
    """
    logits = _checks.floats("logits", logits)
    frames = check_frames(check_logits(logits, time_major), logit_lengths, blank_id)
    wildcard_id = check_wildcard(wildcard_id, frames.logits.shape[-1])
    frames, checked = check_labels(frames, labels, label_lengths, wildcard_id)

    chosen = _dispatch.choose(
        "ctc_align",
        layer=None,
        shape=logits.shape,
        requested=implementation,
        reason=lambda: _fused_viterbi.unsupported_reason(frames.logits, checked.ids),
    )
    rows, fused = (frames.logits, frames.lengths, *checked), chosen == "pallas" and logits.size > 0
    return _align(rows, frames.valid, frames.blank_id, wildcard_id, fused)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _align(
    rows: tuple[Array, ...],
    valid: Array | None,
    blank_id: int,
    wildcard_id: int | None,
    fused: bool,
) -> CTCAlignment:
    align_row = functools.partial(_align_row, blank_id, wildcard_id, fused)
    return _checks.spoil_rows(map_rows(align_row, *rows, batch_rank=rows[0].ndim - 2), valid)


def _align_row(
    blank_id: int,
    wildcard_id: int | None,
    fused: bool,
    logits: Array,
    logit_length: Array,
    labels: Array,
    label_length: Array,
) -> CTCAlignment:
    (frames, classes), real = logits.shape, real_steps(logits.shape[0], logit_length)
    # The search leaves out the softmax's sum, which is the same for all paths. Its last bits vary
    # with the device and the compiled program, and would decide between paths that tie.
    softmax = softmax_terms(logits, logit_length, blank_id)
    searched, tolls = without_tolls(softmax, blank_id)
    searched = searched + jnp.maximum(tolls, _HIGHEST_TOLL)[None]
    if wildcard_id is not None:
        wildcard = jnp.where(real[:, None], softmax.log_total, -jnp.inf)
        searched = jnp.concatenate([searched, wildcard], axis=1)
    fixed = lax.stop_gradient(searched)
    if fused:
        possible, columns = _fused_viterbi.best_path(
            fixed, labels, logit_length, label_length, blank_id=blank_id
        )
    else:
        possible, columns = _viterbi.best_path(fixed, labels, label_length, blank_id=blank_id)
    column_classes = jnp.pad(labels, (1, 0), constant_values=blank_id)
    path = column_classes[columns]
    # A sum along the path, so that the score can be differentiated.
    along = jnp.take_along_axis(softmax.log_probs, path[:, None], axis=1, mode="clip")[:, 0]
    score = jnp.where(path == classes, 0, along).sum()  # class V is the wildcard
    if wildcard_id is not None:
        path = jnp.where(path == classes, wildcard_id, path)

    times, unset = jnp.arange(frames, dtype=jnp.int32), jnp.full_like(column_classes, frames)
    starts, ends = unset.at[columns].min(times), jnp.zeros_like(unset).at[columns].max(times + 1)
    has_span = real_steps(labels.shape[0], label_length) & possible
    alignment = CTCAlignment(
        path=jnp.where(real & possible, path, -1),
        scores=jnp.where(possible, score, -jnp.inf),
        starts=jnp.where(has_span, starts[1:], -1),
        ends=jnp.where(has_span, ends[1:], -1),
    )
    return _checks.spoil_rows(alignment, ~jnp.isnan(softmax.log_total).any())
