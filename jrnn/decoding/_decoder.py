"""`CTCDecoder`: checks its arguments, and maps a search over the rows."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._errors import ShapeError
from jrnn._logits._arguments import Frames, Integers, check_blank, check_frames, check_logits
from jrnn._logits._frames import result_type
from jrnn._logits._rows import map_rows
from jrnn._varying import varying_alike
from jrnn.decoding import _stream
from jrnn.decoding._arguments import check_room, check_scorers, check_weight
from jrnn.decoding._beam_search import BeamSearch
from jrnn.decoding._greedy import GreedySearch
from jrnn.decoding._hypotheses import Hypotheses
from jrnn.decoding._scoring import Weighted
from jrnn.decoding._stream import Stream
from jrnn.scorers import Scorer

_STATIC, _LEAVES = ("num_classes", "beam_width", "blank_id"), ("scorers", "label_bonus")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class CTCDecoder:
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

    def __post_init__(self) -> None:
        classes, width = _checks.size("num_classes", self.num_classes), self.beam_width
        vars(self).update(
            num_classes=classes,
            beam_width=None if width is None else _checks.integer("beam_width", width, minimum=1),
            blank_id=check_blank(self.blank_id, classes),
            scorers=check_scorers(self.scorers, classes),
            label_bonus=check_weight("label_bonus", self.label_bonus),
        )
        if self.scorers and width is None:
            raise ValueError("scorers need a beam, but beam_width is None. Pass beam_width=16.")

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
        return _decode(self, frames.logits, frames.lengths, frames.valid)

    def initial_state(self, batch_shape: Sequence[int], max_labels: int) -> Any:
        """The state of streams that haven't begun: a pytree whose every leaf is `[B, ...]`.

        Args:
            batch_shape: The batch axes, such as `(B,)`.
            max_labels: L, the room for each hypothesis. The state's size doesn't grow after that.
        """
        shape = _checks.batch_shape("batch_shape", batch_shape)
        max_labels = _checks.integer("max_labels", max_labels, minimum=0)
        self._check_room(shape, max_labels, "max_labels")
        return _start(self, shape, max_labels)

    def update(self, state: Any, logits: ArrayLike, logit_lengths: Integers | None = None) -> Any:
        """The state after one more chunk. However the frames are cut, the result is the same.

        Args:
            state: From `initial_state` or `update`.
            logits: The chunk, `[B, T, V]`.
            logit_lengths: The number of real frames of each row in this chunk, 0 included.
        """
        frames = self._check_frames(logits, logit_lengths)
        return _update(self, _check_type(state), frames.logits, frames.lengths, frames.valid)

    def result(self, state: Any) -> Hypotheses:
        """The hypotheses if the streams ended here, with L = `max_labels`. The state can go on.

        A row has scores NaN and all integers -1 if one of its hypotheses is longer than L, or if
        it has met a NaN or a bad traced length.
        """
        return _result(self, _check_type(state))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        return leaves, tuple(getattr(self, name) for name in _STATIC)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Iterable[Any]) -> Self:
        decoder = object.__new__(cls)  # unchecked, since JAX puts placeholders in the leaves
        vars(decoder).update(zip(_STATIC + _LEAVES, (*static, *leaves), strict=True))
        return decoder

    def _search(self, dtype: DTypeLike) -> _stream.Search:
        bonus = jnp.asarray(self.label_bonus, dtype)
        if self.beam_width is None:
            return GreedySearch(self.blank_id, bonus)
        scorers = tuple(Weighted(each, jnp.asarray(weight, dtype)) for each, weight in self.scorers)
        return BeamSearch(self.beam_width, self.blank_id, scorers, bonus)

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
            scorers = [scorer for scorer, _ in self.scorers]
            check_room(batch_shape, self.beam_width, self.num_classes, scorers, steps, name)


@jax.jit
def _decode(decoder: CTCDecoder, logits: Array, lengths: Array, valid: Array | None) -> Hypotheses:
    dtype = result_type(logits.dtype)

    def decode(decoder: CTCDecoder, logits: Array, length: Array, valid: Array | None) -> Any:
        stream = _stream.start(decoder._search(dtype), logits.shape[0], dtype)
        return _row_result(decoder, _update_row(decoder, stream, logits, length, valid))

    return map_rows(decode, logits, lengths, valid, batch_rank=lengths.ndim, shared=[decoder])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _start(decoder: CTCDecoder, batch_shape: _checks.Shape, max_labels: int) -> Stream:
    dtype = jnp.result_type(float)
    stream = _stream.start(decoder._search(dtype), max_labels, dtype)
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, batch_shape + leaf.shape), stream)


@jax.jit
def _update(
    decoder: CTCDecoder, state: Stream, logits: Array, lengths: Array, valid: Array | None
) -> Stream:
    _check_shapes(decoder, state)
    if (batch_shape := state.frames_seen.shape) != lengths.shape:
        raise ShapeError(
            f"logits has shape {logits.shape}, but state has batch shape {batch_shape}. "
            "Pass a row for each stream, with length 0 where there is nothing new."
        )
    rows = state, logits, lengths, valid
    return map_rows(_update_row, *rows, batch_rank=lengths.ndim, shared=[decoder])


@jax.jit
def _result(decoder: CTCDecoder, state: Stream) -> Hypotheses:
    _check_shapes(decoder, state)
    return map_rows(_row_result, state, batch_rank=state.frames_seen.ndim, shared=[decoder])


def _update_row(decoder: CTCDecoder, stream: Stream, *chunk: Any) -> Stream:
    decoder, stream, chunk = varying_alike((decoder, stream, chunk))
    return _stream.update(decoder._search(stream.dtype), stream, *chunk)


def _row_result(decoder: CTCDecoder, stream: Stream) -> Hypotheses:
    return _stream.result(decoder._search(stream.dtype), stream)


def _check_type(state: Any) -> Stream:
    if not isinstance(state, Stream):
        raise TypeError(
            f"state must come from initial_state or update, but is {_checks.describe(state)}."
        )
    return jax.tree.map(functools.partial(_checks.array, "state"), state)


def _check_shapes(decoder: CTCDecoder, state: Stream) -> None:
    sizes = state.frames_seen.shape, state.labels.shape[-1]
    expected = jax.eval_shape(lambda decoder: _start(decoder, *sizes), decoder)
    _checks.tree("state", state, expected, "this decoder", "Make it with its initial_state.")
