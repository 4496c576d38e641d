"""Layers that feed one another."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn.cells._cell import Cell, step_arguments
from jrnn.cells._keywords import checked_input
from jrnn.cells._layer import Layer, Output, Params, State, build, checked_layer
from jrnn.cells._precision import is_float
from jrnn.cells._step import take_step


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stack(Layer):
    """Layers in sequence, each reading the outputs of the one before.

    Parameters and states are tuples with one entry a layer.

    Attributes:
        layers: Cells, `Bidirectional`s or other `Stack`s, first to last. Kept as a tuple.
        dropout: The chance of zeroing each value passed between two layers. It applies only when
            `run` is given a `dropout_key`, and never to the last layer's outputs.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> stack = jrnn.Stack([jrnn.LSTMCell(8), jrnn.GRUCell(4)])
        >>> states, ys = jrnn.run(stack, stack.init(jax.random.key(0), 3), jnp.ones((2, 5, 3)))
        >>> states[0].h.shape, states[1].shape, ys.shape
        ((2, 8), (2, 4), (2, 5, 4))
    """

    layers: Sequence[Layer]
    _: dataclasses.KW_ONLY
    dropout: float = 0.0

    def __post_init__(self) -> None:
        self._check_field("layers", _checked_layers)
        self._check_field("dropout", _checks.dropout_rate)

    @property
    def output_size(self) -> int:
        """The last layer's output size."""
        return self.layers[-1].output_size

    def init(
        self, key: jax.Array, input_size: int, *, dtype: DTypeLike = jnp.float32
    ) -> tuple[Params, ...]:
        """Draws each layer's parameters, the first's for inputs `[..., input_size]`."""
        keys = jax.random.split(_checks.random_key("key", key), len(self.layers))
        sizes = [input_size, *(layer.output_size for layer in self.layers[:-1])]
        return tuple(
            build(layer.init, layer_key, size, dtype=dtype)
            for layer, layer_key, size in zip(self.layers, keys, sizes, strict=True)
        )

    def initial_state(
        self, batch_shape: Shape, *, dtype: DTypeLike = jnp.float32
    ) -> tuple[State, ...]:
        """Each layer's initial state."""
        return tuple(build(layer.initial_state, batch_shape, dtype=dtype) for layer in self.layers)

    def step(
        self,
        params: tuple[Params, ...],
        state: tuple[State, ...],
        x: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        extras: Any = None,
        context: Any = None,
    ) -> tuple[tuple[State, ...], Output]:
        """Takes one step of every layer, without dropout.

        Args:
            params: What `init` returns.
            state: A tuple like `initial_state(batch_shape)`.
            x: The input, `[*batch_shape, D]`.
            dtype: The type of the matmuls and the output. None promotes `x` with `params`.
            extras: One step of `run`'s `extras`: a pytree of arrays `[*batch_shape, ...]`.
            context: As for `run`.

        Returns:
            The new state, and the last layer's output.

        Raises:
            ValueError: If a layer reads backwards, as a `Bidirectional` does.
        """
        check_one_way(self)
        params, state, x, dtype = step_arguments(self, Stack, params, state, x, dtype)
        extras = checked_input(self, "extras", extras, x.shape[:-1], "x has batch shape")
        context = checked_input(self, "context", context, x.shape[:-1], "x has batch shape")
        return _step_through(self, dtype, params, state, x, extras, context)

    def _takes(self, keyword: str) -> bool:
        return any(layer._takes(keyword) for layer in self.layers)


def _step_through(
    layer: Layer, dtype: DTypeLike, params: Params, state: State, x: jax.Array, *inputs: Any
) -> tuple[State, Output]:
    if isinstance(layer, Cell):
        return take_step(layer, dtype, params, state, x, *inputs)
    assert isinstance(layer, Stack)
    states, rank = [], x.ndim
    for index, part in enumerate(layer.layers):
        if index:
            x = next_input(layer.layers[index - 1], x, rank)
        new_state, x = _step_through(part, dtype, params[index], state[index], x, *inputs)
        states.append(new_state)
    return tuple(states), x


def check_one_way(layer: Layer) -> None:
    """Refuses a layer that can't be run a step at a time."""
    if isinstance(layer, Stack):
        for part in layer.layers:
            check_one_way(part)
    elif not isinstance(layer, Cell):
        raise ValueError(
            f"step needs one-way layers, but {layer!r} reads backwards from a sequence's end. "
            "Run it on whole sequences."
        )


def next_input(layer: Layer, output: Output, rank: int) -> jax.Array:
    """The output of a layer inside a stack, if the next layer can read it."""
    if not (isinstance(output, jax.Array) and output.ndim == rank and is_float(output)):
        raise ValueError(
            f"{layer!r} gives {_checks.describe(output)} as its output, but the next layer needs "
            "one array of features. In a Stack, only the last layer may return a pytree."
        )
    return output


def _checked_layers(name: str, layers: Iterable[Layer]) -> tuple[Layer, ...]:
    if not isinstance(layers, Iterable):
        raise TypeError(
            f"{name} must be a list of layers, but is {_checks.describe(layers)}. Pass [layer]."
        )
    layers = tuple(checked_layer(f"{name}[{index}]", layer) for index, layer in enumerate(layers))
    if not layers:
        raise ValueError(f"{name} must hold at least one layer, but is empty.")
    return layers
