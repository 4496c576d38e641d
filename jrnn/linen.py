"""Flax Linen modules over jrnn's layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import serialization
from jax.typing import ArrayLike, DTypeLike

import jrnn
from jrnn import _checks, _modules
from jrnn._checks import Shape
from jrnn.cells._layer import Layer, Output, Params, State, build, checked_layer

__all__ = ["GRU", "LSTM", "RNN", "Cell"]


class _Recurrent(nn.Module, kw_only=True):
    """Runs `self.layer`, which a subclass supplies as a field or as a property."""

    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    time_major: bool = False
    checkpoint_every: int | None = None
    implementation: str | None = None
    deterministic: bool | None = None

    @nn.compact
    def __call__(
        self,
        xs: ArrayLike,
        state: State | None = None,
        *,
        lengths: Any = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reset_state: State | None = None,
        extras: Any = None,
        context: Any = None,
        reverse: bool = False,
        deterministic: bool | None = None,
    ) -> tuple[State, Output]:
        """Runs the layer, as `jrnn.run` does.

        Args:
            xs: Inputs `[B, T, D]`.
            state: The state before the first step. None means `layer.initial_state`.
            lengths: The number of real steps in each row, `[B]`.
            mask: True at real steps, `[B, T]`.
            resets: True where a new episode starts, `[B, T]`.
            reset_state: The state that resets return to. None means `layer.initial_state`.
            extras: A pytree of arrays `[B, T, ...]`, for cells whose step takes `extras`.
            context: A pytree of arrays `[B, ...]`, for cells whose step takes `context`.
            reverse: Whether to read the real steps last to first.
            deterministic: Whether dropout is off. A layer with dropout needs it here or on the
                constructor, and draws from the `"dropout"` stream when it is False.

        Returns:
            The final state, and the outputs `[B, T, layer.output_size]`.
        """
        return jrnn.run(
            self.layer,
            _params(self, self.layer, xs),
            xs,
            state,
            lengths=lengths,
            mask=mask,
            resets=resets,
            reset_state=reset_state,
            extras=extras,
            context=context,
            reverse=reverse,
            dropout_key=self._dropout_key(deterministic),
            **_modules.run_options(self),
        )

    @nn.nowrap
    def initial_state(self, batch_shape: Shape) -> State:
        """The state that a call starts from, with leaves `[*batch_shape, ...]`."""
        return _modules.initial_state(self, batch_shape)

    def step(
        self,
        state: State,
        x: ArrayLike,
        *,
        extras: Any = None,
        context: Any = None,
        deterministic: bool | None = None,
    ) -> tuple[State, Output]:
        """Takes one step on `x [B, D]`, as a call with T = 1 would, dropout included.

        Neither `extras` nor the output has a time axis. The layer must read one way.
        """
        return _modules.call_on_one_step(
            self, state, x, extras, context=context, deterministic=deterministic
        )

    def _dropout_key(self, deterministic: bool | None) -> jax.Array | None:
        unsaid = deterministic is None and self.deterministic is None
        if not _modules.has_dropout(self.layer) or (unsaid and self.is_initializing()):
            return None
        if nn.merge_param("deterministic", self.deterministic, deterministic):
            return None
        return self.make_rng("dropout")


class RNN(_Recurrent):
    """Runs any jrnn layer over sequences.

    Its `"params"` are `flax.serialization.to_state_dict` of what `layer.init` returns: the same
    tree, with each tuple written as a dict with the keys `"0"`, `"1"` and so on.

    Attributes:
        layer: A cell, a `Bidirectional` or a `Stack`.
        dtype: The type of matmuls and outputs. None promotes the inputs with the parameters.
        param_dtype: The type of the parameters.
        time_major: Whether T is the first axis of inputs, outputs, `mask`, `resets` and `extras`.
        checkpoint_every: Keep one state in this many for the backward pass.
        implementation: None, `"scan"` or `"pallas"`.
        deterministic: Whether dropout is off. None leaves it to each call.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> rnn = jrnn.linen.RNN(jrnn.ElmanCell(8))
        >>> xs = jnp.ones((2, 5, 3))
        >>> state, ys = rnn.apply(rnn.init(jax.random.key(0), xs), xs)
        >>> state.shape, ys.shape
        ((2, 8), (2, 5, 8))
    """

    layer: Layer

    def __post_init__(self) -> None:
        checked_layer("layer", self.layer)
        super().__post_init__()


class _Stacked(_Recurrent):
    _cell_type: ClassVar[type[jrnn.GatedCell]]

    hidden_size: int
    num_layers: int = dataclasses.field(default=1, kw_only=True)
    bidirectional: bool = dataclasses.field(default=False, kw_only=True)
    dropout: float = dataclasses.field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        _modules.warn_of_idle_dropout(self.num_layers, self.dropout)
        super().__post_init__()

    @property
    def layer(self) -> jrnn.Stack:
        """The layer, for `layer.output_size`."""
        cell = self._cell_type(self.hidden_size)
        return _modules.stack_of(cell, self.num_layers, self.bidirectional, self.dropout)


class LSTM(_Stacked):
    """A `Stack` of `LSTMCell`s, called like `RNN` and with its keyword arguments.

    The state is a tuple with one entry a layer.

    Attributes:
        hidden_size: H, the number of units in each layer and direction.
        num_layers: How many layers to stack.
        bidirectional: Whether each layer also reads backwards, for outputs `[B, T, 2 * H]`.
        dropout: The rate of dropout between layers.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> lstm = jrnn.linen.LSTM(8, bidirectional=True)
        >>> xs = jnp.ones((2, 5, 3))
        >>> [(forward, backward)], ys = lstm.apply(lstm.init(jax.random.key(0), xs), xs)
        >>> forward.h.shape, ys.shape
        ((2, 8), (2, 5, 16))
    """

    _cell_type = jrnn.LSTMCell


class GRU(_Stacked):
    """A `Stack` of `GRUCell`s. It takes the same arguments as `LSTM`.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> gru = jrnn.linen.GRU(8)
        >>> xs = jnp.ones((2, 5, 3))
        >>> [h], ys = gru.apply(gru.init(jax.random.key(0), xs), xs)
        >>> h.shape, ys.shape
        ((2, 8), (2, 5, 8))
    """

    _cell_type = jrnn.GRUCell


class Cell(nn.RNNCellBase):
    """A jrnn cell for use inside `flax.linen.RNN`. Flax then runs the loop, so no kernel is used.

    Attributes:
        cell: Any jrnn cell without recurrent dropout.
        dtype: The type of matmuls and outputs. None promotes the inputs with the parameters.
        param_dtype: The type of the parameters.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, jrnn
        >>> rnn = nn.RNN(jrnn.linen.Cell(jrnn.GRUCell(8)))
        >>> xs = jnp.ones((2, 5, 3))
        >>> rnn.apply(rnn.init(jax.random.key(0), xs), xs).shape
        (2, 5, 8)
    """

    cell: jrnn.Cell
    dtype: DTypeLike | None = dataclasses.field(default=None, kw_only=True)
    param_dtype: DTypeLike = dataclasses.field(default=jnp.float32, kw_only=True)

    def __post_init__(self) -> None:
        _modules.check_single_step(self.cell)
        super().__post_init__()

    @nn.compact
    def __call__(self, carry: State, inputs: jax.Array) -> tuple[State, jax.Array]:
        """Takes one step on inputs `[B, D]`, and returns the new state and the output."""
        return _modules.step(self, _params(self, self.cell, inputs), carry, inputs)

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array, input_shape: tuple[int, ...]) -> State:
        """Returns the cell's initial state for inputs `[B, D]`. It draws nothing from `rng`."""
        return _modules.initial_carry(self.cell, input_shape, self.param_dtype)

    @property
    def num_feature_axes(self) -> int:
        """Always 1: the last axis of the inputs holds the features."""
        return 1


def _params(module: _Recurrent | Cell, layer: Layer, inputs: ArrayLike) -> Params:
    """The layer's parameters, drawn and stored first if the module has none yet.

    They are read without `Module.param`, which would trace the initialisers on every call, and
    would report inputs of the wrong width as a fault of the parameters.
    """
    if module.is_mutable_collection("params") and not module.variables.get("params"):
        inputs = _checks.array("xs", inputs)
        _checks.min_rank("xs", inputs, 1, "[..., D]")
        dtype = _checks.float_type("param_dtype", module.param_dtype)
        fresh = build(layer.init, module.make_rng("params"), inputs.shape[-1], dtype=dtype)
        trees = map(serialization.to_state_dict, (_modules.boxers(layer, fresh, "linen"), fresh))
        for name, value in jax.tree.map(lambda box, array: box(array), *trees).items():
            module.put_variable("params", name, value)
    return _restore_tuples(nn.meta.unbox(module.variables.get("params", {})))


def _restore_tuples(stored: Any) -> Any:
    """Undoes `to_state_dict`."""
    if not isinstance(stored, Mapping):
        return stored
    positions = [str(index) for index in range(len(stored))]
    if stored and set(stored) == set(positions):
        return tuple(_restore_tuples(stored[position]) for position in positions)
    return {name: _restore_tuples(value) for name, value in stored.items()}
