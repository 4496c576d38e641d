"""`RNNTDecoder`: checks its arguments, and what the user's functions return."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jrnn import _checks
from jrnn._errors import ShapeError
from jrnn._logits._arguments import Integers, check_blank, check_lengths
from jrnn._logits._rows import map_rows
from jrnn._varying import varying_alike
from jrnn.decoding._hypotheses import Hypotheses
from jrnn.transducer import _greedy, _joiner
from jrnn.transducer._greedy import Prediction, Streams

_PREDICT_EXAMPLE = "lambda params, state, labels: (state, params[labels])"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class RNNTDecoder:
    """Greedy decoding of a transducer, on whole rows or on a stream of chunks.

    At each turn it takes the likeliest class. A label is fed to the predictor, and the blank moves
    on to the next frame.

    `predict` and `join` are traced once for each shape, as by `jax.jit`, so whatever may change
    belongs in `params`. There is one batch axis; `jax.vmap` adds others.

    Args:
        predict: `predict(params, predictor_state, labels [B])` gives the next predictor state and
            `predicted [B, P]`. It is first given the blank's class.
        join: `join(params, e [B, E], p [B, P])` gives logits `[B, V]`.
        num_classes: V, the blank included.
        blank_id: The blank's class. A negative one counts from the end.
        max_labels_per_frame: After this many labels on one frame the blank is taken, and scored,
            however unlikely it is.

    Examples:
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

    def __post_init__(self) -> None:
        _checks.function("predict", self.predict, _PREDICT_EXAMPLE)
        _checks.function("join", self.join, _joiner.EXAMPLE)
        classes, most = _checks.size("num_classes", self.num_classes), self.max_labels_per_frame
        vars(self).update(
            num_classes=classes,
            blank_id=check_blank(self.blank_id, classes),
            max_labels_per_frame=_checks.integer("max_labels_per_frame", most, minimum=1),
        )

    def initial_state(self, params: Any, predictor_state: Any, max_labels: int) -> Any:
        """The state of streams that haven't begun: a pytree whose every leaf is `[B, ...]`.

        Args:
            params: A pytree of arrays, handed to `predict` and `join`.
            predictor_state: The predictor's state before any input: a pytree of arrays `[B, ...]`.
            max_labels: L, the room for each row's labels. The state's size doesn't grow after that.
        """
        max_labels = _checks.integer("max_labels", max_labels, minimum=0)
        return _start(self, params, predictor_state, max_labels)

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
        rows, encoded = _count_streams(state), _checks.floats("encoded", encoded)
        _checks.min_rank("encoded", encoded, 2, "[B, T, E]")
        because = f"must be [B, T, E], and state has B = {rows}"
        fix = "Pass a row for each stream, with length 0 where there is nothing new."
        _checks.shape("encoded", encoded, (rows, *encoded.shape[-2:]), because, fix)
        lengths = check_lengths("logit_lengths", logit_lengths, encoded.shape[:2], of="encoded")
        return _update(self, params, state, encoded, *lengths)

    def result(self, state: Any) -> Hypotheses:
        """The labels so far, with W = 1 and L = `max_labels`. The state can go on.

        The score is the log-probability of the one path taken, blanks included. A row has score NaN
        and all integers -1 if it has outgrown L, or has met a NaN logit or a bad traced length.
        """
        _count_streams(state)
        return _greedy.result(state)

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
def _start(decoder: RNNTDecoder, params: Any, predictor_state: Any, max_labels: int) -> Streams:
    shapes = [leaf.shape for leaf in jax.tree.leaves(predictor_state)]
    if not shapes or not all(shape and shape[0] == shapes[0][0] for shape in shapes):
        raise ShapeError(
            f"predictor_state must hold arrays whose first axis is the batch, but their shapes are "
            f"{shapes}. For a predictor that needs no state, pass jnp.zeros(B)."
        )

    def start(params: Any, predictor_state: Any) -> Streams:
        leaf = jax.tree.leaves(predictor_state)[0]
        blanks = jnp.full_like(leaf, decoder.blank_id, jnp.int32, shape=leaf.shape[:1])
        return _greedy.start(decoder._predict(params, predictor_state, blanks), max_labels)

    return map_rows(start, predictor_state, own_axes=1, shared=[params])


@jax.jit
def _update(
    decoder: RNNTDecoder,
    params: Any,
    state: Streams,
    encoded: Array,
    lengths: Array,
    valid: Array | None,
) -> Streams:
    def update(params: Any, rows: Any) -> Streams:
        params, (state, encoded, lengths, valid) = varying_alike((params, rows))
        predict = functools.partial(decoder._predict, params)
        join = functools.partial(_joiner.joined, decoder.join, params, classes=decoder.num_classes)
        state = state._replace(score=_checks.spoil_rows(state.score, valid))
        options = decoder.blank_id, decoder.max_labels_per_frame
        return _greedy.update(predict, join, state, encoded, lengths, *options)

    return map_rows(update, (state, encoded, lengths, valid), own_axes=1, shared=[params])


def _count_streams(state: Any) -> int:
    """B, once `state` is seen to be a decoder's."""
    if not isinstance(state, Streams):
        raise TypeError(
            f"state must come from initial_state or update, but is {_checks.describe(state)}."
        )
    return state.lengths.shape[0]
