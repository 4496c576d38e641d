"""What the NNX and Linen modules share. Nothing here imports Flax."""

import dataclasses
from typing import Any

import jax
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn.cells import Cell
from jrnn.cells._layer import Layer, Params, State, fresh_state
from jrnn.cells._precision import state_type
from jrnn.recurrence import Bidirectional, Stack


def stack_of(cell: Cell, num_layers: int, bidirectional: bool, dropout: float) -> Stack:
    """The layer behind the `LSTM` and `GRU` modules."""
    layer = Bidirectional(cell) if _checks.flag("bidirectional", bidirectional) else cell
    return Stack([layer] * _checks.integer("num_layers", num_layers, minimum=1), dropout=dropout)


def run_options(module: Any) -> dict[str, Any]:
    """The arguments of `run` that a module takes on its constructor."""
    names = ("dtype", "time_major", "checkpoint_every", "implementation")
    return {name: getattr(module, name) for name in names}


def has_dropout(layer: Layer) -> bool:
    """Whether a dropout key would change the layer's results."""
    if isinstance(layer, Cell):
        return getattr(layer, "recurrent_dropout", 0.0) > 0
    if isinstance(layer, Stack) and layer.dropout and len(layer.layers) > 1:
        return True
    inner = jax.tree.leaves([getattr(layer, field.name) for field in dataclasses.fields(layer)])
    return any(has_dropout(each) for each in inner if isinstance(each, Layer))


def check_single_step(cell: Any) -> None:
    """Refuses what can't be run a step at a time."""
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
