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

    Examples:
        The best path is two blanks, but three paths spell `[1]`, and together they are likelier.

        >>> import jax.numpy as jnp, jrnn
        >>> logits = jnp.log(jnp.array([[0.6, 0.4], [0.6, 0.4]]))
        >>> beams = jrnn.ctc_beam_search(logits, beam_width=2)
        >>> beams.labels.tolist(), [round(p, 2) for p in jnp.exp(beams.scores).tolist()]
        ([[1, -1], [-1, -1]], [0.64, 0.36])
    """
    width = _checks.integer("beam_width", beam_width, minimum=1)
    frames = check_frames(check_logits(logits), logit_lengths, blank_id)
    if _checks.fixed_size("ctc_beam_search", "T", frames.logits.shape[-2]) * width >= 2**31 - 1:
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

    def ready_for(self, label: Array) -> Array:
        """The paths that may take `label` next: a repeat needs a blank between."""
        return jnp.where(label == self.last, self.on_blank, self.total)

    def has_parent(self, nodes: Array) -> Array:
        """Whether each entry in use is a child of each of `nodes [1, K]`, `[W, K]`."""
        return (self.parent[:, None] == nodes) & (self.total[:, None] > -jnp.inf)


class _Frame(NamedTuple):
    log_probs: Array  # [V]
    labels: Array  # [C]: the label that each candidate for growth adds
    label_log_probs: Array  # [C]
    unused_nodes: Array  # [W]


def _search_row(logits: Array, length: Array, *, blank_id: int, width: int) -> CTCDecoding:
    frames, classes = logits.shape
    log_probs = log_probabilities(logits, length, blank_id)
    growing, ranks = _worth_growing(width, classes)
    without_blank = jnp.where(jnp.arange(classes)[None] == blank_id, -jnp.inf, log_probs)
    best_log_probs, best_labels = lax.top_k(without_blank, int(ranks.max()) + 1)
    labels = best_labels[:, ranks]
    unused_nodes = ROOT + 1 + jnp.arange(frames * width, dtype=jnp.int32).reshape(frames, width)

    # A carry must be mapped and sharded like the steps from the start, so it is made from them.
    zeros = jnp.full(width, 0 * labels.sum(dtype=jnp.int32))
    nothing, no_label = zeros.astype(log_probs.dtype) - jnp.inf, zeros + NO_LABEL
    certain = nothing.at[0].set(0)
    start = _Beam(certain, certain, nothing, no_label, zeros + ROOT, no_label)
    (beam, _), (choices, offsets) = lax.scan(
        functools.partial(_step, blank_id, growing),
        (start, Trie.empty(frames * width + 1, classes, zero=zeros[0])),
        _Frame(log_probs, labels, best_log_probs[:, ranks], unused_nodes),
    )

    emitted = _trace_back(choices, growing, labels)
    emitted = jnp.where(beam.total[None] > -jnp.inf, emitted, NO_LABEL)
    scores = jnp.where(jnp.isnan(log_probs[:, blank_id]).any(), jnp.nan, beam.total + offsets.sum())
    return jax.vmap(pack)(emitted.T, scores)


def _worth_growing(width: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs (entry, label), both by rank, that can reach the next beam: about W log W.

    Each of the first i + 1 entries has k + 1 labels as good as pair (i, k), one of which may be
    held back as a repeat. If (i + 1) * k exceeds W, the beam fills without the pair.
    """
    entry, rank = np.indices((width, min(classes, width + 1)), dtype=np.int32)
    worthwhile = rank <= width // (entry + 1)
    return entry[worthwhile], rank[worthwhile]


def _step(
    blank_id: int, growing: np.ndarray, carry: tuple[_Beam, Trie], frame: _Frame
) -> tuple[tuple[_Beam, Trie], tuple[Array, Array]]:
    """The next beam, which candidates it holds, and the score taken off them all."""
    beam, trie = carry
    width = len(beam.total)
    staying = _stay(beam, frame.log_probs, blank_id)
    grown = _grow(jax.tree.map(lambda field: field[growing], beam), frame, beam)
    candidates = jax.tree.map(lambda *fields: jnp.concatenate(fields), staying, grown)

    total, choice = lax.top_k(candidates.total, width)
    beam = jax.tree.map(lambda field: field[choice], candidates)
    trie, node = trie.extend(beam.node, beam.last, frame.unused_nodes, wanted=choice >= width)

    offset = jnp.where(total[0] > -jnp.inf, total[0], 0)
    on_blank, on_label = beam.on_blank - offset, beam.on_label - offset
    beam = beam._replace(total=total - offset, on_blank=on_blank, on_label=on_label, node=node)
    return (beam, trie), (choice, offset)


def _stay(beam: _Beam, log_probs: Array, blank_id: int) -> _Beam:
    """Each prefix one frame on, with the paths that reach it from a parent in the beam."""
    parents = jax.tree.map(lambda field: field[None], beam)
    arriving = jnp.where(
        beam.has_parent(parents.node), parents.ready_for(beam.last[:, None]), -jnp.inf
    )
    on_label = jnp.logaddexp(beam.on_label, arriving.max(axis=1)) + log_probs[beam.last]
    on_blank = beam.total + log_probs[blank_id]
    total = jnp.logaddexp(on_blank, on_label)
    return beam._replace(total=total, on_blank=on_blank, on_label=on_label)


def _grow(parents: _Beam, frame: _Frame, beam: _Beam) -> _Beam:
    """Each parent with one more label, unless the beam has that already. Nodes are yet to move."""
    known = (beam.has_parent(parents.node[None]) & (beam.last[:, None] == frame.labels[None])).any(
        0
    )
    total = jnp.where(known, -jnp.inf, parents.ready_for(frame.labels) + frame.label_log_probs)
    on_blank = jnp.full_like(total, -jnp.inf)
    return _Beam(total, on_blank, total, frame.labels, node=parents.node, parent=parents.node)


def _trace_back(choices: Array, growing: np.ndarray, labels: Array) -> Array:
    """What each entry of the last beam emitted at each frame, `[T, W]`."""
    width = choices.shape[1]
    entries = np.arange(width, dtype=np.int32)
    # Not left a constant, which vmap can't index along an explicitly sharded axis.
    sources = 0 * choices.sum(dtype=jnp.int32) + np.concatenate([entries, growing])

    def step(entries: Array, frame_choices: Array) -> tuple[Array, Array]:
        return sources[frame_choices[entries]], frame_choices[entries]

    _, taken = lax.scan(step, sources[:width], choices, reverse=True)
    additions = jnp.pad(labels, ((0, 0), (width, 0)), constant_values=NO_LABEL)
    return jnp.take_along_axis(additions, taken, axis=1)
