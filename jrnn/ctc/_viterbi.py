"""The likeliest path through one row's lattice, on `lax.scan`.

Of equally likely paths, the one found is that which, read from the last frame back, is on a label
whenever it can be, and on the same label for as long as it can. That is, on a tie, a blank is
entered from the label before it rather than from itself; a label from itself, else from the label
before, else from the blank; and the path ends on the last label rather than on the blank.

The choices of all states at all frames would fill T × N. So a long row is cut into segments, and a
first pass keeps only the states at each segment's start. The pass back redoes one segment at a
time. A path spells at most S labels in S frames, so it redoes only a window of S + 1 states.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jrnn import _checks
from jrnn._logits._split_log import SplitLog
from jrnn.ctc._lattice import Lattice, States, build_lattice

_LONGEST_SEGMENT = 4096  # frames

_Place = tuple[Array, Array]  # the number of labels spelled, and whether it is on the last of them


def best_path(
    log_probs: Array, labels: Array, label_length: Array, *, blank_id: int
) -> tuple[Array, Array]:
    """Whether any path spells the labels, and the best one's column at each frame: n on label n,
    and 0 on a blank. The padding of `log_probs [T, V]` is certain blanks, and each real frame may
    be off by a constant."""
    lattice = build_lattice(labels, blank_id)
    segments = _cut(log_probs, blank_id)
    count, size, _ = segments.shape
    window = lattice.classes.shape[0]
    if count > 1 and not _checks.is_symbolic((window,)):
        window = min(window, size + 1)

    def pass_over(states: States, segment: Array) -> tuple[States, States]:
        return (lattice.sweep(SplitLog.larger, states, segment)[0],) * 2

    def pass_back(
        place: _Place, segment: tuple[States, Array]
    ) -> tuple[_Place, tuple[Array, Array]]:
        (states, log_probs), (spelled, on_label) = segment, place
        first = jnp.maximum(spelled + 1 - window, 0)
        (classes, needs_blank), states = jax.tree.map(
            lambda field: lax.dynamic_slice_in_dim(field, first, window), (lattice[:2], states)
        )
        # Column 0 must stay the blank's. The path can be on that label only before the segment.
        part = Lattice(classes.at[0].set(blank_id), needs_blank)
        (blank, _), choices = part.sweep(SplitLog.larger, states, log_probs)
        (before, on_label), columns = _trace_back(part, choices, (spelled - first, on_label))
        reached = blank.whole[spelled - first] != -jnp.inf
        return (first + before, on_label), (reached, jnp.where(columns > 0, first + columns, 0))

    start = lattice.start(log_probs)
    starts = jax.tree.map(lambda field: field[None], start)
    if count > 1:
        later = lax.scan(pass_over, start, segments[:-1])[1]
        starts = jax.tree.map(lambda *parts: jnp.concatenate(parts), starts, later)
    spelled = label_length + jnp.zeros_like(start[0].whole, jnp.int32, ())  # varies like the steps
    end = spelled, jnp.zeros_like(spelled, bool)
    _, by_segment = lax.scan(pass_back, end, (starts, segments), reverse=True)
    reached, columns = by_segment
    return reached[-1], columns.ravel()[: log_probs.shape[0]]


def _cut(log_probs: Array, blank_id: int) -> Array:
    """Segments `[count, S, V]`, filled up with certain blanks: one at least, to end every path."""
    frames, classes = log_probs.shape
    count = 1 if _checks.is_symbolic((frames,)) else frames // _LONGEST_SEGMENT + 1
    size = frames // count + 1
    blanks = jnp.full((count * size - frames, classes), -jnp.inf, log_probs.dtype)
    return jnp.concatenate([log_probs, blanks.at[:, blank_id].set(0)]).reshape(count, size, classes)


def _trace_back(
    lattice: Lattice, choices: tuple[Array, Array], end: _Place
) -> tuple[_Place, Array]:
    """Where the path to `end` stood before these frames, and its column at each."""

    def step(place: _Place, frame_choices: tuple[Array, Array]) -> tuple[_Place, Array]:
        spelled, on_label = place
        label_beat_blank, label_stayed = frame_choices
        arrived = on_label & ~label_stayed[spelled] & (spelled > 0)
        before = jnp.where(arrived, spelled - 1, spelled)
        from_label = label_beat_blank[before] & ~(arrived & lattice.needs_blank[before])
        was_on_label = from_label | (on_label & ~arrived)
        return (before, was_on_label), jnp.where(on_label, spelled, 0)

    return lax.scan(step, end, choices, reverse=True)
