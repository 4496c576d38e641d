"""`CTCDecoder`: checks its arguments, and maps a search over the rows."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._errors import ShapeError
from jrnn._logits._arguments import Frames, Integers, check_frames, check_logits
from jrnn._logits._frames import result_type
from jrnn._logits._rows import map_rows
from jrnn._pytrees import exportable
from jrnn._varying import varying_alike
from jrnn.decoding import _blocks, _stream
from jrnn.decoding._arguments import check_room, check_state_type
from jrnn.decoding._beam_search import BeamSearch
from jrnn.decoding._greedy import GreedySearch
from jrnn.decoding._hypotheses import Hypotheses
from jrnn.decoding._options import DecoderOptions
from jrnn.decoding._stream import Progress, Stream
from jrnn.scorers import Scorer


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class CTCDecoder(DecoderOptions):
    """Greedy or beam search with language models, on whole rows or on a stream of chunks.

    `score = log(sum of the kept paths' probabilities) + sum of weight * scorer's total +
    label_bonus * length`

    It is a pytree. Pass it to a jitted function as an argument: the scorers' tables then stay out
    of the program, and other weights need no new one.

    Args:
        num_classes: V, the blank included.
        beam_width: W, the number of prefixes kept after each frame. None is greedy decoding, which
            follows the one likeliest path: W is 1, and there can be no scorers.
        blank_id: The blank's class. A negative one counts from the end.
        scorers: Pairs of a scorer from `jrnn.scorers` and its weight.
        label_bonus: Added for each label. It offsets a language model's taste for short sequences.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> logits = 9 * jax.nn.one_hot(jnp.array([[1, 1, 0, 2]]), 3)
        >>> decoder = jrnn.CTCDecoder(3, beam_width=4)
        >>> decoder(logits).labels[0, 0].tolist()
        [1, 2, -1, -1]
        >>> state = decoder.initial_state((1,), max_labels=3)
        >>> for chunk in logits[:, :1], logits[:, 1:]:
        ...     state = decoder.update(state, chunk)
        >>> decoder.result(state).frames[0, 0].tolist()
        [0, 3, -1]
    """

    num_classes: int
    _: dataclasses.KW_ONLY
    beam_width: int | None = None
    blank_id: int = 0
    scorers: Sequence[tuple[Scorer, ArrayLike]] = ()
    label_bonus: ArrayLike = 0.0

    def __call__(self, logits: ArrayLike, logit_lengths: Integers | None = None) -> Hypotheses:
        """Decodes whole rows.

        Args:
            logits: Scores or log-probabilities `[B, T, V]`, with any number of batch axes.
            logit_lengths: The number of real frames in each row, `[B]`. None means T.

        Returns:
            Hypotheses with L = T. A row with a NaN in a real frame, or with a bad traced length,
            has scores NaN and all integers -1.
        """
        frames = self._check_frames(logits, logit_lengths)
        steps = frames.logits.shape[-2]
        room = _blocks.rounded_up(steps) if _blocks.takes_blocks((self, frames)) else steps
        stream = _start(self, frames.batch_shape, room, result_type(frames.logits.dtype))
        return _cut(self._result(self._update(stream, frames)), steps)

    def initial_state(self, batch_shape: Sequence[int], max_labels: int) -> Any:
        """The state of streams that haven't begun: a pytree whose every leaf is `[B, ...]`.

        Args:
            batch_shape: The batch axes, such as `(B,)`.
            max_labels: L, the room for each hypothesis. The state's size doesn't grow after that.
        """
        shape = _checks.batch_shape("batch_shape", batch_shape)
        max_labels = _checks.integer("max_labels", max_labels, minimum=0)
        self._check_room(shape, max_labels, "max_labels")
        return _start(self, shape, max_labels, jnp.result_type(float))

    def update(self, state: Any, logits: ArrayLike, logit_lengths: Integers | None = None) -> Any:
        """The state after one more chunk. However the frames are cut, the result is the same.

        Args:
            state: From `initial_state` or `update`.
            logits: The chunk, `[B, T, V]`.
            logit_lengths: The number of real frames of each row in this chunk, 0 included.
        """
        frames = self._check_frames(logits, logit_lengths)
        state = self._check_state(state)
        if state.frames_seen.shape != frames.batch_shape:
            raise ShapeError(
                f"logits has shape {frames.logits.shape}, but state has batch shape "
                f"{state.frames_seen.shape}. Pass a row for each stream, with length 0 where there "
                "is nothing new."
            )
        return self._update(state, frames)

    def result(self, state: Any) -> Hypotheses:
        """The hypotheses if the streams ended here, with L = `max_labels`. The state can go on.

        An entry that is longer than L has score NaN and all integers -1. So has every entry of a
        row that has met a NaN or a bad traced length.
        """
        return self._result(self._check_state(state))

    def _update(self, stream: Stream, frames: Frames) -> Stream:
        rank, chunks = frames.lengths.ndim, [(frames.logits, frames.lengths)]
        if _blocks.takes_blocks((self, stream, frames)):
            chunks = _blocks.blocks(frames.logits, frames.lengths)  # type: ignore[assignment]
        state, parts = stream.search, []
        for chunk in chunks:
            state, progress = _advance(self, state, *chunk, stream.dtype)
            parts.append(progress)
        while len(parts) > 1:  # in pairs, so that only powers of two are ever compiled
            pairs = itertools.zip_longest(parts[::2], parts[1::2])
            parts = [_on_rows(Progress.then, rank, *pair) for pair in pairs]
        rows = stream._replace(search=None), parts[0], frames.lengths, frames.valid
        return _on_rows(_stream.record, rank, *rows)._replace(search=state)

    def _result(self, stream: Stream) -> Hypotheses:
        rank = stream.frames_seen.ndim
        paths, scores = _finish(self, stream.search, rank, stream.dtype)
        return _on_rows(_stream.hypotheses, rank, stream._replace(search=None), paths, scores)

    def _search(self, dtype: DTypeLike) -> _stream.Search:
        if self.beam_width is None:
            return GreedySearch(self.blank_id, jnp.asarray(self.label_bonus, dtype))
        return BeamSearch(self.beam_width, self.blank_id, self._scoring(dtype))

    def _check_state(self, state: Any) -> Stream:
        state = check_state_type(state, Stream)
        _check_shapes(self, state)
        return state

    def _check_frames(self, logits: ArrayLike, logit_lengths: Integers | None) -> Frames:
        logits = check_logits(logits)
        expected = (*logits.shape[:-1], self.num_classes)
        because, fix = f"num_classes is {self.num_classes}", "Count the blank among the classes."
        _checks.shape("logits", logits, expected, because, fix)
        if self.beam_width is not None:
            _checks.fixed_size("Beam search", "T", logits.shape[-2])
        self._check_room(logits.shape[:-2], logits.shape[-2], "T")
        return check_frames(logits, logit_lengths, self.blank_id)

    def _check_room(self, batch_shape: _checks.Shape, steps: int, name: str) -> None:
        if self.beam_width is not None:
            check_room(batch_shape, self.beam_width, self.num_classes, self.scorers, steps, name)


# The search's own programs see neither the labels nor T, so a new length compiles only small ones.


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _start(
    decoder: CTCDecoder, batch_shape: _checks.Shape, max_labels: int, dtype: DTypeLike
) -> Stream:
    search = decoder._search(dtype)
    stream = _stream.start(search.start(), search.paths, max_labels, dtype)
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, batch_shape + leaf.shape), stream)


@functools.partial(jax.jit, static_argnames="dtype")
def _advance(
    decoder: CTCDecoder, state: Any, logits: Array, lengths: Array, dtype: DTypeLike
) -> tuple[Any, Progress]:
    def advance(decoder: CTCDecoder, *row: Any) -> tuple[Any, Progress]:
        decoder, (state, logits, length) = varying_alike((decoder, row))
        return decoder._search(dtype).advance(state, logits.astype(dtype), length)

    return map_rows(advance, state, logits, lengths, batch_rank=lengths.ndim, shared=[decoder])


@functools.partial(jax.jit, static_argnames=("batch_rank", "dtype"))
def _finish(decoder: CTCDecoder, state: Any, batch_rank: int, dtype: DTypeLike) -> Any:
    def finish(decoder: CTCDecoder, state: Any) -> tuple[Array, Array]:
        return decoder._search(dtype).finish(state)

    return map_rows(finish, state, batch_rank=batch_rank, shared=[decoder])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_rows(function: Callable[..., Any], batch_rank: int, *arrays: Any) -> Any:
    return map_rows(function, *arrays, batch_rank=batch_rank)


@functools.partial(jax.jit, static_argnames="room")
def _cut(found: Hypotheses, room: int) -> Hypotheses:
    labels, frames = found.labels[..., :room], found.frames[..., :room]
    return dataclasses.replace(found, labels=labels, frames=frames)


@jax.jit
def _check_shapes(decoder: CTCDecoder, state: Stream) -> None:
    sizes = state.frames_seen.shape, state.labels.shape[-1], state.dtype
    expected = jax.eval_shape(lambda decoder: _start(decoder, *sizes), decoder)
    _checks.tree("state", state, expected, "this decoder", "Make it with its initial_state.")
