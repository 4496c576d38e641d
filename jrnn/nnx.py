"""Flax NNX modules over jrnn's layers."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

import jrnn
from jrnn import _checks, _modules
from jrnn._checks import Shape
from jrnn._pytrees import call_as_pytree
from jrnn.cells._layer import Layer, Output, Params, State, build, checked_layer, refuse_flax_module
from jrnn.loops._flax import has_state

__all__ = ["GRU", "LSTM", "RNN", "Cell", "fuse"]


class RNN(nnx.Module):
    """Runs any jrnn layer over sequences, and owns its parameters.

    Args:
        layer: A cell, a `Bidirectional` or a `Stack`.
        in_features: D, the size of the inputs' last axis.
        dtype: The type of matmuls and outputs. None promotes the inputs with the parameters.
        param_dtype: The type of the parameters.
        time_major: Whether T is the first axis of inputs, outputs, `mask`, `resets` and `extras`.
        checkpoint_every: Keep one state in this many for the backward pass.
        implementation: None, `"scan"` or `"pallas"`.
        deterministic: Whether dropout is off. `.train()`, `.eval()` and `nnx.view` set it.
        rngs: Gives the `params` stream, and the `dropout` stream if the layer has dropout.

    Attributes:
        layer: The layer, for `layer.output_size`.
        weights: The tree that `layer.init` returns, with an `nnx.Param` for each array.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> from flax import nnx
        >>> rnn = jrnn.nnx.RNN(jrnn.ElmanCell(8), 3, rngs=nnx.Rngs(0))
        >>> state, ys = rnn(jnp.ones((2, 5, 3)), lengths=[5, 2])
        >>> state.shape, ys.shape
        ((2, 8), (2, 5, 8))
    """

    def __new__(cls, /, *arguments: Any, **options: Any) -> Self:
        # Flax's RNN takes only a cell, and __init__ would just miss its other arguments.
        if cls.__init__ is RNN.__init__:
            refuse_flax_module("layer", arguments[0] if arguments else options.get("layer"))
        return super().__new__(cls)

    def __init__(
        self,
        layer: Layer,
        in_features: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        time_major: bool = False,
        checkpoint_every: int | None = None,
        implementation: str | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.layer = checked_layer("layer", layer)
        self.in_features = in_features
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.time_major = time_major
        self.checkpoint_every = checkpoint_every
        self.implementation = implementation
        self.deterministic = deterministic
        self.weights = _init(layer, in_features, param_dtype, rngs)
        self.rngs = nnx.data(rngs.dropout.fork() if _modules.has_dropout(layer) else None)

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
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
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
            deterministic: Overrides the module's own setting for this call.
            rngs: An `nnx.Rngs`, a stream or a key for this call's dropout, in place of its own.

        Returns:
            The final state, and the outputs `[B, T, layer.output_size]`.
        """
        if deterministic is None:
            deterministic = self.deterministic
        dropout_key = None
        if self.rngs is not None and not deterministic:
            dropout_key = _dropout_key(self.rngs if rngs is None else rngs)
        return jrnn.run(
            self.layer,
            _arrays(self.weights),
            xs,
            state,
            lengths=lengths,
            mask=mask,
            resets=resets,
            reset_state=reset_state,
            extras=extras,
            context=context,
            reverse=reverse,
            dropout_key=dropout_key,
            **_modules.run_options(self),
        )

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
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> tuple[State, Output]:
        """Takes one step on `x [B, D]`, as a call with T = 1 would, dropout included.

        Neither `extras` nor the output has a time axis. The layer must read one way.
        """
        return _modules.call_on_one_step(
            self, state, x, extras, context=context, deterministic=deterministic, rngs=rngs
        )

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook that `nnx.view` calls.

        Args:
            deterministic: If True, dropout is off.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class _Stacked(RNN):
    _cell_type: ClassVar[type[jrnn.GatedCell]]

    def __init__(
        self,
        in_features: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        layer = _modules.stack_of(self._cell_type(hidden_size), num_layers, bidirectional, dropout)
        _modules.warn_of_idle_dropout(num_layers, dropout)
        super().__init__(layer, in_features, rngs=rngs, **options)


class LSTM(_Stacked):
    """An `RNN` over a `Stack` of `LSTMCell`s. Its state is a tuple with one entry a layer.

    Args:
        in_features: D, the size of the inputs' last axis.
        hidden_size: H, the number of units in each layer and direction.
        num_layers: How many layers to stack.
        bidirectional: Whether each layer also reads backwards, for outputs `[B, T, 2 * H]`.
        dropout: The rate of dropout between layers.
        rngs: Gives the `params` and `dropout` streams.
        **options: The other keyword arguments of `RNN`, such as `dtype`.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> from flax import nnx
        >>> lstm = jrnn.nnx.LSTM(3, 8, bidirectional=True, rngs=nnx.Rngs(0))
        >>> [(forward, backward)], ys = lstm(jnp.ones((2, 5, 3)))
        >>> forward.h.shape, ys.shape
        ((2, 8), (2, 5, 16))
    """

    _cell_type = jrnn.LSTMCell


class GRU(_Stacked):
    """An `RNN` over a `Stack` of `GRUCell`s. It takes the same arguments as `LSTM`.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> from flax import nnx
        >>> gru = jrnn.nnx.GRU(3, 8, rngs=nnx.Rngs(0))
        >>> [h], ys = gru(jnp.ones((2, 5, 3)))
        >>> h.shape, ys.shape
        ((2, 8), (2, 5, 8))
    """

    _cell_type = jrnn.GRUCell


class Cell(nnx.RNNCellBase):
    """A jrnn cell for use inside `nnx.RNN`. Flax then runs the loop, so no kernel is used.

    Args:
        cell: Any jrnn cell without recurrent dropout.
        in_features: D, the size of the inputs' last axis.
        dtype: The type of matmuls and outputs. None promotes the inputs with the parameters.
        param_dtype: The type of the parameters.
        rngs: Gives the `params` stream.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> from flax import nnx
        >>> rnn = nnx.RNN(jrnn.nnx.Cell(jrnn.GRUCell(8), 3, rngs=nnx.Rngs(0)))
        >>> rnn(jnp.ones((2, 5, 3))).shape
        (2, 5, 8)
    """

    def __init__(
        self,
        cell: jrnn.Cell,
        in_features: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        _modules.check_single_step(cell)
        self.cell = cell
        self.in_features = in_features
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.weights = _init(cell, in_features, param_dtype, rngs)

    def __call__(self, carry: State, inputs: jax.Array) -> tuple[State, jax.Array]:
        """Takes one step on inputs `[B, D]`, and returns the new state and the output."""
        return _modules.step(self, _arrays(self.weights), carry, inputs)

    def initialize_carry(
        self,
        input_shape: tuple[int, ...],
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        carry_init: Initializer | None = None,
    ) -> State:
        """Returns the state for inputs `[B, D]`: the cell's own, or one drawn by `carry_init`."""
        carry = _modules.initial_carry(self.cell, input_shape, self.param_dtype)
        if carry_init is None:
            return carry
        if rngs is None:
            raise ValueError("carry_init needs random keys, but rngs is None. Pass nnx.Rngs(0).")
        stream = rngs.carry if isinstance(rngs, nnx.Rngs) else rngs
        return jax.tree.map(lambda leaf: carry_init(stream(), leaf.shape, leaf.dtype), carry)

    @property
    def num_feature_axes(self) -> int:
        """Always 1: the last axis of the inputs holds the features."""
        return 1


def _init(layer: Layer, in_features: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Any:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, but is {rngs!r}. Pass rngs=nnx.Rngs(0).")
    in_features = _checks.size("in_features", in_features)
    dtype = _checks.float_type("param_dtype", dtype)
    params = build(layer.init, rngs.params(), in_features, dtype=dtype)
    boxers = _modules.boxers(layer, params, "nnx")
    return nnx.data(jax.tree.map(lambda box, array: nnx.Param(box(array)), boxers, params))


def _dropout_key(rngs: nnx.Rngs | nnx.RngStream | jax.Array) -> jax.Array:
    source = rngs.dropout if isinstance(rngs, nnx.Rngs) else rngs
    return source() if isinstance(source, nnx.RngStream) else _checks.random_key("rngs", source)


def _arrays(params: Any) -> Params:
    return jax.tree.map(
        lambda param: param[...], params, is_leaf=lambda node: isinstance(node, nnx.Variable)
    )


def fuse(fn: Callable[..., Any], *, implementation: str | None = None) -> Callable[..., Any]:
    """`jrnn.fuse` for a function that may change its NNX modules, as batch norm and dropout do.

    Args:
        fn: A module, one of its methods, or a function that takes modules as arguments.
        implementation: None, `"scan"` or `"pallas"`, for every scan.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> from flax import nnx
        >>> model = nnx.RNN(nnx.GRUCell(3, 8, rngs=nnx.Rngs(0)))
        >>> apply = jrnn.nnx.fuse(lambda model, xs: model(xs))
        >>> nnx.jit(apply)(model, jnp.ones((2, 20, 3))).shape
        (2, 20, 8)
    """
    jrnn.fuse(fn, implementation=implementation)  # which checks the arguments

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        leaves, call = jax.tree.flatten(call_as_pytree(fn, args, kwargs), is_leaf=has_state)
        modules = {index: leaf for index, leaf in enumerate(leaves) if has_state(leaf)}
        graph, state = nnx.split(modules)

        def on_copies(arrays: list[Any], others: list[Any]) -> Any:
            copies = nnx.merge(graph, jax.tree.unflatten(structure, arrays), copy=True)
            before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(copies))}
            fn, args, kwargs = jax.tree.unflatten(call, (dict(enumerate(others)) | copies).values())
            results = fn(*args, **kwargs)
            after = nnx.to_flat_state(nnx.state(copies))
            changed = [(path, x) for path, x in after if not _holds(x, before.get(path))]
            return results, nnx.from_flat_state(changed)

        arrays, structure = jax.tree.flatten(state)
        others = [None if index in modules else leaf for index, leaf in enumerate(leaves)]
        results, changes = jrnn.fuse(on_copies, implementation=implementation)(arrays, others)
        nnx.update(modules, changes)
        return results

    return fused


def _holds(variable: Any, arrays: list[Any] | None) -> bool:
    """Whether a variable has these very arrays. What is unchanged is left untouched."""
    return arrays is not None and list(map(id, jax.tree.leaves(variable))) == list(map(id, arrays))
