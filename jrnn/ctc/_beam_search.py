"""Prefix beam search.

At each frame every prefix in the beam either stays as it is or grows by one label. A grown prefix
that is in the beam already adds its paths to that entry; the trie's numbers tell which those are.
No prefix is ever copied: each frame notes its choices, and one pass back spells the results.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jrnn import _checks
from jrnn.ctc._arguments import Integers, check_frames, check_logits
from jrnn.ctc._decoding import NO_LABEL, CTCDecoding, pack
from jrnn.ctc._frames import log_probabilities
from jrnn.ctc._search import search_rows
from jrnn.ctc._trie import ROOT, Trie


def ctc_beam_search(
    logits: ArrayLike,
    *,
    beam_width: int = 16,
    logit_lengths: Integers | None = None,
    blank_id: int = 0,
) -> CTCDecoding:
    """Finds likely label sequences, adding up the paths that spell the same one.

    After each frame the `beam_width` likeliest prefixes are kept. If no prefix is ever dropped, the
    scores equal minus `ctc_loss`; otherwise they lack the paths through the dropped ones.

    Args:
        logits: Scores or log-probabilities `[B, T, V]`, with any number of batch axes.
        beam_width: W, the number of sequences kept and returned.
        logit_lengths: The number of real frames in each row, `[B]`. None means T.
        blank_id: The blank's class. A negative one counts from the end.

    Returns:
        `.labels [B, W, T]` padded with -1, `.lengths [B, W]`, and `.scores [B, W]`, the natural
        logs of the summed probabilities, best first. A row's sequences are all different. Unused
        entries have score -inf and length 0. A row with a NaN in a real frame, or with a bad traced
        length, has scores NaN and all integers -1.

    Example:
        The best path is two blanks, but three paths spell `[1]`, and together they are likelier.

        >>> logits = jnp.log(jnp.array([[0.6, 0.4], [0.6, 0.4]]))
        >>> beams = jrnn.ctc_beam_search(logits, beam_width=2)
        >>> beams.labels.tolist(), [round(p, 2) for p in jnp.exp(beams.scores).tolist()]
        ([[1, -1], [-1, -1]], [0.64, 0.36])
    """
    width = _checks.integer("beam_width", beam_width, minimum=1)
    frames = check_frames(check_logits(logits), logit_lengths, blank_id)
    if frames.logits.shape[-2] * width >= 2**31 - 1:
        raise ValueError(
            f"beam_width times the number of frames must be below 2**31 - 1, but is {width} times "
            f"{frames.logits.shape[-2]}. Pass a smaller beam_width."
        )
    return search_rows(_search_row, frames, width=width)


class _Beam(NamedTuple):
    """W prefixes, best first. Log-probabilities are relative to the best, to keep their digits."""

    total: Array  # of all paths that spell the prefix; -inf in an unused entry
    on_blank: Array  # of those that end in a blank
    on_label: Array  # of those that end in its last label
    last: Array  # that label
    node: Array  # its number in the trie
    parent: Array  # the number of the prefix without its last label


class _Frame(NamedTuple):
    log_probs: Array  # [V]
    labels: Array  # [K]: the likeliest classes other than the blank, best first
    label_log_probs: Array  # [K]
    unused_nodes: Array  # [W]


def _search_row(logits: Array, length: Array, *, blank_id: int, width: int) -> CTCDecoding:
    frames, classes = logits.shape
    log_probs = log_probabilities(logits, length, blank_id)
    without_blank = jnp.where(jnp.arange(classes)[None] == blank_id, -jnp.inf, log_probs)
    label_log_probs, labels = lax.top_k(without_blank, min(classes, width + 1))
    unused_nodes = ROOT + 1 + jnp.arange(frames * width, dtype=jnp.int32).reshape(frames, width)

    nothing = jnp.full_like(log_probs, -jnp.inf, shape=width)
    certain, no_label = nothing.at[0].set(0), jnp.full_like(nothing, NO_LABEL, jnp.int32)
    start = _Beam(certain, certain, nothing, no_label, jnp.full_like(no_label, ROOT), no_label)
    (beam, _), (sources, emitted, offsets) = lax.scan(
        functools.partial(_step, blank_id),
        (start, Trie.empty(frames * width + 1, classes, like=log_probs)),
        _Frame(log_probs, labels, label_log_probs, unused_nodes),
    )

    emitted = jnp.where(beam.total[None] > -jnp.inf, _trace_back(sources, emitted), NO_LABEL)
    scores = jnp.where(jnp.isnan(log_probs[:, blank_id]).any(), jnp.nan, beam.total + offsets.sum())
    return jax.vmap(pack)(emitted.T, scores)


def _step(
    blank_id: int, carry: tuple[_Beam, Trie], frame: _Frame
) -> tuple[tuple[_Beam, Trie], tuple[Array, Array, Array]]:
    """The next beam; and each entry's source, its new label, and the score taken off them all."""
    beam, trie = carry
    width = len(beam.total)
    alive = beam.total > -jnp.inf
    is_child = (beam.parent[:, None] == beam.node[None]) & alive[:, None]  # [child, parent]

    def ready_for(label: Array, entry: np.ndarray) -> Array:
        """The paths of an entry that may take `label` next: a repeat needs a blank between."""
        return jnp.where(label == beam.last[entry], beam.on_blank[entry], beam.total[entry])

    entries = np.arange(width, dtype=np.int32)
    ready = ready_for(beam.last[:, None], entries[None])
    from_parent = jnp.where(is_child, ready, -jnp.inf).max(axis=1)
    stay_on_label = jnp.logaddexp(beam.on_label, from_parent) + frame.log_probs[beam.last]
    stay_on_blank = beam.total + frame.log_probs[blank_id]

    growing, ranks = _worth_growing(width, len(frame.labels))
    labels = frame.labels[ranks]
    in_beam = (is_child[:, growing] & (beam.last[:, None] == labels[None])).any(axis=0)
    grown = jnp.where(in_beam, -jnp.inf, ready_for(labels, growing) + frame.label_log_probs[ranks])

    totals = jnp.concatenate([jnp.logaddexp(stay_on_blank, stay_on_label), grown])
    total, choice = lax.top_k(totals, width)
    grew = choice >= width
    source = jnp.concatenate([entries, growing])[choice]
    emitted = jnp.pad(labels, (width, 0), constant_values=NO_LABEL)[choice]
    trie, node = trie.extend(beam.node[source], emitted, frame.unused_nodes, wanted=grew)

    offset = jnp.where(total[0] > -jnp.inf, total[0], 0)
    beam = _Beam(
        total=total - offset,
        on_blank=jnp.where(grew, -jnp.inf, stay_on_blank[source]) - offset,
        on_label=jnp.where(grew, total, stay_on_label[source]) - offset,
        last=jnp.where(grew, emitted, beam.last[source]),
        node=node,
        parent=jnp.where(grew, beam.node[source], beam.parent[source]),
    )
    return (beam, trie), (source, emitted, offset)


def _worth_growing(width: int, labels: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs (entry, label), both by rank, that can reach the next beam: about W log W.

    Each of the first i + 1 entries has k + 1 labels as good as pair (i, k), one of which may be
    held back as a repeat. If (i + 1) * k exceeds W, the beam fills without the pair.
    """
    entry, rank = np.indices((width, labels), dtype=np.int32)
    worthwhile = rank <= width // (entry + 1)
    return entry[worthwhile], rank[worthwhile]


def _trace_back(sources: Array, emitted: Array) -> Array:
    """What each entry of the last beam emitted at each frame, `[T, W]`."""

    def step(entries: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
        return frame[0][entries], frame[1][entries]

    width = sources.shape[1]
    last = jnp.zeros_like(sources, shape=width) + jnp.arange(width, dtype=jnp.int32)
    return lax.scan(step, last, (sources, emitted), reverse=True)[1]
