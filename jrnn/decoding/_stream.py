"""One row's stream of chunks, whichever search reads it."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn._logits._split_log import SplitLog
from jrnn._pytrees import exportable
from jrnn.decoding._hypotheses import Hypotheses

NO_LABEL = -1

exportable(SplitLog)


class Progress(NamedTuple):
    """What a chunk of T frames did to a search's P open paths."""

    origins: Array  # [P]: the earlier path that each continues
    emitted: Array  # [P, T]: the label that it began at each frame, or NO_LABEL
    score: Array  # to add to every hypothesis

    def then(self, later: "Progress | None") -> "Progress":
        """That of this chunk and the next. None stands for as many frames of padding."""
        if later is None:
            paths = jnp.arange(len(self.origins), dtype=jnp.int32)
            later = Progress(
                paths, jnp.full_like(self.emitted, NO_LABEL), jnp.zeros_like(self.score)
            )
        emitted = jnp.concatenate([self.emitted[later.origins], later.emitted], axis=1)
        return Progress(self.origins[later.origins], emitted, self.score + later.score)


class Search(Protocol):
    """Follows P paths through the frames. Its state holds no labels, and is otherwise its own."""

    @property
    def paths(self) -> int: ...

    def start(self) -> Any: ...

    def advance(self, state: Any, logits: Array, length: Array) -> tuple[Any, Progress]: ...

    def finish(self, state: Any) -> tuple[Array, Array]:
        """The W hypotheses if the row ended here, best first: their paths, and their own scores."""


@exportable
class Stream(NamedTuple):
    search: Any
    labels: Array  # [P, L], padded with NO_LABEL
    frames: Array  # [P, L], likewise
    lengths: Array  # [P]; labels past L are counted, but not kept
    score: SplitLog  # shared by all hypotheses; NaN once the row is spoiled
    frames_seen: Array

    @property
    def dtype(self) -> jnp.dtype:
        return self.score.whole.dtype


def start(search_state: Any, paths: int, max_labels: int, dtype: DTypeLike) -> Stream:
    blanks = jnp.full((paths, max_labels), NO_LABEL, jnp.int32)
    lengths, zero = jnp.zeros(paths, jnp.int32), jnp.zeros((), dtype)
    return Stream(search_state, blanks, blanks, lengths, SplitLog(zero, zero), jnp.int32(0))


def record(stream: Stream, progress: Progress, length: Array, valid: Array | None) -> Stream:
    """Writes down what the search made of a chunk with `length` real frames."""
    origins, emitted, score = progress
    is_label, lengths = emitted != NO_LABEL, stream.lengths[origins]
    columns = lengths[:, None] + jnp.cumsum(is_label, axis=1, dtype=jnp.int32) - 1
    rows = jnp.arange(len(origins), dtype=jnp.int32)[:, None]
    places = rows, jnp.where(is_label, columns, stream.labels.shape[1])
    frames = stream.frames_seen + jnp.arange(emitted.shape[1], dtype=jnp.int32)[None]
    return Stream(
        stream.search,
        labels=stream.labels[origins].at[places].set(emitted, mode="drop"),
        frames=stream.frames[origins].at[places].set(frames, mode="drop"),
        lengths=lengths + is_label.sum(axis=1, dtype=jnp.int32),
        score=stream.score.times(_checks.spoil_rows(score, valid)),
        frames_seen=stream.frames_seen + length,
    )


def hypotheses(stream: Stream, paths: Array, scores: Array) -> Hypotheses:
    """For these of its paths, and their own scores."""
    used = scores != -jnp.inf
    found = Hypotheses(
        labels=jnp.where(used[:, None], stream.labels[paths], NO_LABEL),
        lengths=jnp.where(used, stream.lengths[paths], 0),
        scores=stream.score.value + scores,
        frames=jnp.where(used[:, None], stream.frames[paths], NO_LABEL),
    )
    return spoil(found)


def spoil(found: Hypotheses) -> Hypotheses:
    """NaN and -1 in all the entries of a row that has a NaN, and in each that has outgrown L."""
    is_sound = ~jnp.isnan(found.scores).any(axis=-1, keepdims=True)
    return _checks.spoil_rows(found, is_sound & (found.lengths <= found.labels.shape[-1]))
