"""What the NNX and Linen modules share."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn.cells import Cell, GatedCell
from jrnn.cells._all_states import unwrapped
from jrnn.cells._boxes import box_api, rebox
from jrnn.cells._cell import EMBED_FIRST
from jrnn.cells._gated import DRAWN_BY
from jrnn.cells._keywords import checked_input
from jrnn.cells._layer import Layer, Output, Params, State, fresh_state, refuse_flax_module
from jrnn.cells._precision import state_type
from jrnn.recurrence import Bidirectional, Stack
from jrnn.recurrence._stack import check_one_way


def stack_of(cell: Cell, num_layers: int, bidirectional: bool, dropout: float) -> Stack:
    """The layer behind the `LSTM` and `GRU` modules."""
    layer = Bidirectional(cell) if _checks.flag("bidirectional", bidirectional) else cell
    return Stack([layer] * _checks.integer("num_layers", num_layers, minimum=1), dropout=dropout)


def warn_of_idle_dropout(num_layers: int, dropout: float) -> None:
    """Warns of dropout that has no place to act."""
    if num_layers == 1 and _checks.dropout_rate("dropout", dropout):
        warnings.warn(
            f"dropout={dropout} does nothing with num_layers=1, since it applies only between "
            "layers. Add a layer, or apply Flax's Dropout to the outputs.",
            stacklevel=2,
        )


def boxers(layer: Layer, params: Params, api: str) -> Any:
    """A tree like `params`, of functions that put each array back in its initializer's box.

    That is how `with_partitioning` reaches a module's variables. `api` is "linen" or "nnx".
    """
    if isinstance(layer, Stack | Bidirectional):
        parts = layer.layers if isinstance(layer, Stack) else layer._directions
        if type(params) is tuple and len(params) == len(parts):
            return tuple(boxers(part, own, api) for part, own in zip(parts, params, strict=True))
    elif isinstance(layer, GatedCell):
        if type(params) is dict and "recurrent_kernel" in params:
            return {name: _cell_boxers(layer, name, value, api) for name, value in params.items()}
    elif isinstance(wrapped := getattr(layer, "cell", None), Layer):
        return boxers(wrapped, params, api)  # a wrapper, which may have its cell's parameters
    return _no_boxers(params)


def _no_boxers(params: Params) -> Any:
    return jax.tree.map(lambda _: functools.partial(rebox, None), params)


def _cell_boxers(cell: GatedCell, name: str, value: Any, api: str) -> Any:
    if name not in DRAWN_BY or not isinstance(value, jax.Array):
        return _no_boxers(value)
    shape = (cell.output_size, cell.hidden_size) if name == "recurrent_kernel" else value.shape
    box = _empty_box(getattr(cell, DRAWN_BY[name]), shape)
    if box_api(box) not in (None, api):
        raise TypeError(
            f"{DRAWN_BY[name]} is partitioned with flax.{box_api(box)}, but the module is from "
            f"jrnn.{api}. Use flax.{api}.with_partitioning."
        )
    return functools.partial(rebox, box)


def _empty_box(initializer: Any, shape: tuple[int, ...]) -> Any:
    """The box that an initializer returns, or None. It is traced, so that nothing is drawn."""
    boxes = []

    def draw() -> None:
        boxes.append(rebox(initializer(jax.random.key(0), shape, jnp.float32), None))

    try:
        jax.eval_shape(draw)
    except jax.errors.JAXTypeError:  # an initializer that needs values, as one in NumPy does
        with jax.ensure_compile_time_eval():
            draw()
    return boxes[0]


def run_options(module: Any) -> dict[str, Any]:
    """The arguments of `run` that a module takes on its constructor."""
    names = ("dtype", "time_major", "checkpoint_every", "implementation")
    return {name: getattr(module, name) for name in names}


def initial_state(module: Any, batch_shape: Shape) -> State:
    """The initial state of a module's layer, in the type that a call returns."""
    dtype = module.param_dtype if module.dtype is None else module.dtype
    return fresh_state(module.layer, batch_shape, state_type(dtype))


def call_on_one_step(
    module: Any, state: State, x: ArrayLike, extras: Any, **options: Any
) -> tuple[State, Output]:
    """Calls a module on a sequence of length 1, and takes the time axis off its outputs."""
    check_one_way(module.layer)
    x = _checks.floats("x", x, EMBED_FIRST)
    _checks.min_rank("x", x, 1, "[..., D]")
    extras = checked_input(module.layer, "extras", extras, x.shape[:-1], "x has batch shape")
    time = 0 if module.time_major else x.ndim - 1
    xs, extras = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, time), (x, extras))
    # A subclass's own __call__ need not know the keywords that aren't used.
    options["extras"] = extras
    given = {name: value for name, value in options.items() if value is not None}
    state, ys = module(xs, state, **given)
    return state, jax.tree.map(lambda leaf: jnp.squeeze(leaf, time), ys)


def has_dropout(layer: Layer) -> bool:
    """Whether a dropout key would change the layer's results."""
    if isinstance(layer, Cell):
        return getattr(unwrapped(layer), "recurrent_dropout", 0.0) > 0
    if isinstance(layer, Stack) and layer.dropout and len(layer.layers) > 1:
        return True
    inner = jax.tree.leaves([getattr(layer, field.name) for field in dataclasses.fields(layer)])
    return any(has_dropout(each) for each in inner if isinstance(each, Layer))


def check_single_step(cell: Any) -> None:
    """Refuses what can't be run a step at a time."""
    refuse_flax_module("cell", cell)
    if not isinstance(cell, Cell):
        raise TypeError(
            f"cell must be a jrnn.Cell, but is {_checks.describe(cell)}. "
            "For a Bidirectional or a Stack, use jrnn's RNN module."
        )
    if has_dropout(cell):
        raise ValueError(
            "cell has recurrent_dropout, which needs one mask for a whole sequence, but this "
            "module sees one step at a time. Use jrnn's RNN module, or set recurrent_dropout=0."
        )


def initial_carry(cell: Cell, input_shape: tuple[int, ...], param_dtype: DTypeLike) -> State:
    """The cell's initial state for an input `[..., D]`, in the type that `step` returns."""
    return fresh_state(cell, tuple(input_shape[:-1]), state_type(param_dtype))


def step(module: Any, params: Params, state: State, x: jax.Array) -> tuple[State, jax.Array]:
    """One step of a module's cell, which need not take a `dtype` unless the module has one."""
    options = {} if module.dtype is None else {"dtype": module.dtype}
    return module.cell.step(params, state, x, **options)
