"""Forced alignment: the Viterbi path through the lattice of given labels."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jrnn.ctc._arguments import Integers, check_frames, check_labels, check_logits
from jrnn.ctc._frames import log_probabilities, real_steps
from jrnn.ctc._lattice import Lattice, build_lattice
from jrnn.ctc._search import search_rows
from jrnn.ctc._split_log import SplitLog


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
) -> CTCAlignment:
    """Finds the likeliest path that spells the labels, and the frames that each label spans.

    Args:
        logits: Scores or log-probabilities `[B, T, V]`, with any number of batch axes.
        labels: Integers `[B, N]`, each a class other than the blank.
        logit_lengths: The number of real frames in each row, `[B]`. None means T.
        label_lengths: The number of real labels in each row, `[B]`. None means N.
        blank_id: The blank's class. A negative one counts from the end.

    Returns:
        `.path [B, T]`, `.scores [B]`, and `.starts` and `.ends [B, N]`, the end exclusive. Integers
        are padded with -1. Where no path spells the labels, the score is -inf and all integers are
        -1. With a NaN in a real frame, or a bad traced length or label, the score is NaN.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> logits = jax.nn.one_hot(jnp.array([[0, 1, 1, 0, 2]]), 3)
        >>> alignment = jrnn.ctc_align(logits, [[1, 2]])
        >>> alignment.path.tolist(), alignment.starts.tolist(), alignment.ends.tolist()
        ([[0, 1, 1, 0, 2]], [[1, 4]], [[3, 5]])
    """
    frames = check_frames(check_logits(logits), logit_lengths, blank_id)
    frames, checked = check_labels(frames, labels, label_lengths)
    return search_rows(_align_row, frames, *checked)


def _align_row(
    logits: Array, logit_length: Array, labels: Array, label_length: Array, *, blank_id: int
) -> CTCAlignment:
    lattice = build_lattice(log_probabilities(logits, logit_length, blank_id), labels, blank_id)
    best, columns = _best_path(lax.stop_gradient(lattice), label_length)
    possible = best != -jnp.inf
    # A sum along the path, so that the score can be differentiated.
    score = jnp.take_along_axis(lattice.log_probs, columns[:, None], axis=1).sum()

    frames = jnp.arange(logits.shape[0], dtype=jnp.int32)
    unset = jnp.full_like(lattice.classes, logits.shape[0])
    starts, ends = unset.at[columns].min(frames), jnp.zeros_like(unset).at[columns].max(frames + 1)
    has_span = real_steps(labels.shape[0], label_length) & possible
    return CTCAlignment(
        path=jnp.where(
            real_steps(logits.shape[0], logit_length) & possible, lattice.classes[columns], -1
        ),
        scores=jnp.where(possible, score, -jnp.inf),
        starts=jnp.where(has_span, starts[1:], -1),
        ends=jnp.where(has_span, ends[1:], -1),
    )


def _best_path(lattice: Lattice, label_length: Array) -> tuple[Array, Array]:
    """The best path's score, and its column of the lattice at each frame: n on label n, else 0."""
    step = functools.partial(lattice.step, SplitLog.larger)
    (blank, label), choices = lax.scan(step, lattice.start(), lattice.log_probs)
    either, ends_on_label = blank.larger(label)

    def step_back(
        state: tuple[Array, Array], frame_choices: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        spelled, on_label = state
        label_beat_blank, label_stayed = frame_choices
        arrived = on_label & ~label_stayed[spelled] & (spelled > 0)
        before = jnp.where(arrived, spelled - 1, spelled)
        from_label = label_beat_blank[before] & ~(arrived & lattice.needs_blank[before])
        was_on_label = from_label | (on_label & ~arrived)
        return (before, was_on_label), jnp.where(on_label, spelled, 0)

    on_label = ends_on_label[label_length]
    ending = (jnp.zeros_like(on_label, jnp.int32) + label_length, on_label)
    return either.value[label_length], lax.scan(step_back, ending, choices, reverse=True)[1]
