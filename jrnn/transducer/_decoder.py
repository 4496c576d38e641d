"""`RNNTDecoder`: checks its arguments, and what the user's functions return."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._errors import ShapeError
from jrnn._logits._arguments import Integers, check_lengths
from jrnn._logits._rows import map_rows
from jrnn._varying import varying_alike
from jrnn.decoding import _blocks
from jrnn.decoding._arguments import check_room, check_state_type
from jrnn.decoding._hypotheses import Hypotheses
from jrnn.decoding._options import DecoderOptions
from jrnn.decoding._stream import Stream
from jrnn.scorers import Scorer
from jrnn.transducer import _joiner
from jrnn.transducer._beam_search import BeamSearch, Entries
from jrnn.transducer._greedy import GreedySearch, Prediction, Streams
from jrnn.transducer._traced import Traced

_PREDICT_EXAMPLE = "lambda params, state, labels: (state, params[labels])"

Search = GreedySearch | BeamSearch


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class RNNTDecoder(DecoderOptions):
    """Greedy or beam search of a transducer, with language models, on a stream of chunks.

    `score = log(sum of the kept paths' probabilities) + sum of weight * scorer's total +
    label_bonus * length`

    It is a pytree, to be passed to a jitted function as an argument. There is one batch axis;
    `jax.vmap` adds others.

    Args:
        predict: `predict(params, predictor_state, labels [B])` gives the next predictor state and
            `predicted [B, P]`. It is first given the blank's class.
        join: `join(params, e [B, E], p [B, P])` gives logits `[B, V]`.
        num_classes: V, the blank included.
        blank_id: The blank's class. A negative one counts from the end.
        max_labels_per_frame: After this many labels on one frame the blank is taken, and scored,
            however unlikely it is.
        beam_width: W, the number of label sequences kept after each frame. None is greedy decoding,
            which takes the likeliest class at each turn: W is 1, and there can be no scorers.
        scorers: Pairs of a scorer from `jrnn.scorers` and its weight.
        label_bonus: Added for each label. It offsets a language model's taste for short sequences.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> def predict(params, state, labels):  # forbids the last label
        ...     return state, -9 * jax.nn.one_hot(labels, 3).at[:, 0].set(0)
        >>> decoder = jrnn.RNNTDecoder(predict, lambda params, e, p: e + p, 3)
        >>> state = decoder.initial_state(None, jnp.zeros(1), max_labels=3)
        >>> state = decoder.update(None, state, jax.nn.one_hot(jnp.array([[1, 1, 0, 2]]), 3))
        >>> found = decoder.result(state)
        >>> found.labels[0, 0].tolist(), found.frames[0, 0].tolist()
        ([1, 2, -1], [0, 3, -1])
    """

    predict: Callable[[Any, Any, Array], tuple[Any, Array]]
    join: _joiner.Join
    num_classes: int
    _: dataclasses.KW_ONLY
    blank_id: int = 0
    max_labels_per_frame: int = 10
    beam_width: int | None = None
    scorers: Sequence[tuple[Scorer, ArrayLike]] = ()
    label_bonus: ArrayLike = 0.0

    def __post_init__(self) -> None:
        _checks.function("predict", self.predict, _PREDICT_EXAMPLE)
        _checks.function("join", self.join, _joiner.EXAMPLE)
        most = _checks.integer("max_labels_per_frame", self.max_labels_per_frame, minimum=1)
        vars(self).update(max_labels_per_frame=most)
        super().__post_init__()

    def initial_state(self, params: Any, predictor_state: Any, max_labels: int) -> Any:
        """The state of streams that haven't begun: a pytree whose every leaf is `[B, ...]`.

        Args:
            params: A pytree of arrays, handed to `predict` and `join`.
            predictor_state: The predictor's state before any input: a pytree of arrays `[B, ...]`.
            max_labels: L, the room for each hypothesis. The state's size doesn't grow after that.
        """
        max_labels = _checks.integer("max_labels", max_labels, minimum=0)
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(predictor_state)]
        if not shapes or not all(shape and shape[0] == shapes[0][0] for shape in shapes):
            raise ShapeError(
                "predictor_state must hold arrays whose first axis is the batch, but their shapes "
                f"are {shapes}. For a predictor that needs no state, pass jnp.zeros(B)."
            )
        if self.beam_width is not None:
            sizes = self.beam_width, self.num_classes, self.scorers, max_labels
            check_room(shapes[0][:1], *sizes, "max_labels")

        def start(shared: Any, predictor_state: Any) -> Any:
            (params, search), predictor_state = varying_alike((shared, predictor_state))
            leaf = jax.tree.leaves(predictor_state)[0]
            blanks = jnp.full_like(leaf, self.blank_id, jnp.int32, shape=leaf.shape[:1])
            arguments = params, predictor_state, blanks
            return _start(search, Traced.of(self._predict, *arguments), arguments, max_labels)

        shared = params, self._search(jnp.result_type(float))
        return map_rows(start, predictor_state, own_axes=1, shared=[shared])

    def update(
        self, params: Any, state: Any, encoded: ArrayLike, logit_lengths: Integers | None = None
    ) -> Any:
        """The state after one more chunk. However the frames are cut, the result is the same.

        Args:
            params: As for `initial_state`.
            state: From `initial_state` or `update`.
            encoded: The encoder's output for the chunk, `[B, T, E]`.
            logit_lengths: The number of real frames of each row in this chunk, 0 included. None
                means T.
        """
        state, encoded = self._check_state(state), _checks.floats("encoded", encoded)
        rows = state.lengths.shape[0]
        _checks.min_rank("encoded", encoded, 2, "[B, T, E]")
        because = f"must be [B, T, E], and state has B = {rows}"
        fix = "Pass a row for each stream, with length 0 where there is nothing new."
        _checks.shape("encoded", encoded, (rows, *encoded.shape[-2:]), because, fix)
        lengths = check_lengths("logit_lengths", logit_lengths, encoded.shape[:2], of="encoded")
        shared = params, self._search(state.score.whole.dtype)
        return map_rows(self._update, (state, encoded, *lengths), own_axes=1, shared=[shared])

    def result(self, state: Any) -> Hypotheses:
        """The hypotheses if the streams ended here, with L = `max_labels`. The state can go on.

        An entry that is longer than L has score NaN and all integers -1. So has every entry of a
        row that has met a NaN logit or a bad traced length.
        """
        state = self._check_state(state)
        return _result(self._search(state.score.whole.dtype), state)

    def _update(self, shared: Any, rows: Any) -> Any:
        """Traces `predict` and `join` anew, and compiles the search only if they have changed."""
        (params, search), (state, encoded, lengths, valid) = varying_alike((shared, rows))
        state = state._replace(score=_checks.spoil_rows(state.score, valid))
        if self.beam_width is None:
            prediction = state.prediction
        else:
            prediction = jax.tree.map(lambda leaf: leaf[:, 0], state.search.prediction)
        frame = jnp.zeros_like(encoded, shape=encoded.shape[::2])
        checked_join = functools.partial(_joiner.joined, self.join, classes=self.num_classes)
        predict = Traced.of(self._predict, params, prediction.state, lengths)
        join = Traced.of(checked_join, params, frame, prediction.output)

        chunks: Any = [(encoded, lengths)]
        if _blocks.takes_blocks((search, predict, join, params, state, chunks)):
            chunks = _blocks.blocks(encoded, lengths)
        for chunk in chunks:
            state = _advance(search, predict, join, params, state, *chunk)
        return state

    def _search(self, dtype: DTypeLike) -> Search:
        scoring, options = self._scoring(dtype), (self.blank_id, self.max_labels_per_frame)
        if self.beam_width is None:
            return GreedySearch(scoring.label_bonus, *options)
        return BeamSearch(scoring, self.beam_width, *options)

    def _check_state(self, state: Any) -> Any:
        if self.beam_width is None:
            return check_state_type(state, Streams)
        state = check_state_type(state, Stream)
        check_state_type(state.search, Entries)
        _check_shapes(self._search(state.dtype), state)
        return state

    def _predict(self, params: Any, state: Any, labels: Array) -> Prediction:
        result = self.predict(params, state, labels)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                "predict must return the pair (predictor_state, predicted), but returned "
                f"{_checks.describe(result)}."
            )
        new_state, output = result
        fix = "Return (predictor_state, predicted), with a state like the one given."
        given = [jnp.shape(leaf) for leaf in jax.tree.leaves(state)]
        returned = [jnp.shape(leaf) for leaf in jax.tree.leaves(new_state)]
        if returned != given:
            raise ShapeError(f"predict turned a state of shapes {given} into {returned}. {fix}")
        output = _checks.floats("predicted", output, fix)
        expected = (*labels.shape, *(output.shape[-1:] or [1]))
        because = f"must be [B, P] for labels of shape {labels.shape}"
        _checks.shape("predicted", output, expected, because, fix)
        return Prediction(new_state, output)


@functools.partial(jax.jit, static_argnames="max_labels")
def _start(search: Search, predict: Traced, arguments: Any, max_labels: int) -> Any:
    return search.start(predict(*arguments), max_labels)


@jax.jit
def _advance(search: Search, predict: Traced, join: Traced, params: Any, *rows: Any) -> Any:
    return search.update(functools.partial(predict, params), functools.partial(join, params), *rows)


@jax.jit
def _result(search: Search, state: Any) -> Hypotheses:
    return map_rows(type(search).result, state, own_axes=1, shared=[search])


@jax.jit
def _check_shapes(search: BeamSearch, state: Stream) -> None:
    prediction = jax.tree.map(lambda leaf: leaf[:, 0], state.search.prediction)
    expected = jax.eval_shape(lambda: search.start(prediction, state.labels.shape[-1]))
    _checks.tree("state", state, expected, "this decoder", "Make it with its initial_state.")
