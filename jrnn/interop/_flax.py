"""Flax's own cells: one dense layer for each gate and side, or one for each side."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrnn import _checks
from jrnn._checks import AnyArray
from jrnn.cells import ElmanCell, GatedCell, GRUCell, LSTMCell
from jrnn.cells._gated import Weights
from jrnn.cells._mgu import MGUCell
from jrnn.interop._subclasses import known_type
from jrnn.interop._weights import cell_params, check_keys, join, listed, read, read_shaped


class _Layout(NamedTuple):
    """The names of a cell's dense layers: each side's in gate order, and those with a bias."""

    cell_type: type[GatedCell]
    inputs: str
    hiddens: str
    biased: str


_LINEN_LSTM = _Layout(LSTMCell, "ii if ig io", "hi hf hg ho", biased="hi hf hg ho")
_LINEN = {
    "LSTMCell": _LINEN_LSTM,
    "OptimizedLSTMCell": _LINEN_LSTM,
    "GRUCell": _Layout(GRUCell, "ir iz in", "hr hz hn", biased="ir iz in hn"),
    "MGUCell": _Layout(MGUCell, "if in", "hf hn", biased="if in hn"),
    "SimpleCell": _Layout(ElmanCell, "i", "h", biased="i"),
}
_NNX = {
    "LSTMCell": _LINEN_LSTM._replace(inputs="ii if_ ig io"),
    "OptimizedLSTMCell": _Layout(LSTMCell, "dense_i", "dense_h", biased="dense_h"),
    # Unlike Linen's, this GRU has no bias inside the reset product.
    "GRUCell": _Layout(GRUCell, "dense_i", "dense_h", biased="dense_i"),
    "SimpleCell": _Layout(ElmanCell, "dense_i", "dense_h", biased="dense_i"),
}


def from_flax(cell: Any, params: Mapping[str, Any] | None = None) -> tuple[GatedCell, Weights]:
    """Converts Flax's `LSTMCell`, `OptimizedLSTMCell`, `GRUCell`, `MGUCell` or `SimpleCell`.

    It takes Linen's and NNX's, and works under `jit`, `vmap` and `grad`. The cell's `dtype` is an
    argument of `jrnn.run`. `residual=True` becomes an identity matrix added to the recurrent
    kernel.

    Args:
        cell: The Flax cell. For an `RNN`, pass `rnn.cell`.
        params: A Linen cell's own `"params"` dict, with entries such as `ii/kernel [D, H]`. An NNX
            cell or a bound Linen cell holds its own.

    Returns:
        A cell and its parameters.

    Raises:
        ValueError: For other cells, subclasses that override a method, a `carry_init` that isn't
            zero, an activation with parameters, and missing or surplus parameters.

    Examples:
        >>> import jrnn
        >>> from flax import nnx
        >>> cell, params = jrnn.interop.from_flax(nnx.GRUCell(3, 8, rngs=nnx.Rngs(0)))
        >>> cell, params["input_kernel"].shape
        (GRUCell(hidden_size=8), (3, 24))
    """
    from flax import linen, nnx, traverse_util

    if kind := known_type(cell, [getattr(nnx, name) for name in _NNX]):
        if params is not None:
            raise ValueError("params is for Linen's cells, but an NNX cell holds its own. Omit it.")
        layout, units = _NNX[kind.__name__], cell.hidden_features
        for name in f"{layout.inputs} {layout.hiddens}".split():
            if not known_type(getattr(cell, name), [nnx.Linear]):
                raise ValueError(f"cell.{name} is not an nnx.Linear. Put its weights in one.")
        params = nnx.to_pure_dict(nnx.state(cell, nnx.Param))
    elif kind := known_type(cell, [getattr(linen, name) for name in _LINEN], _linen_fields(cell)):
        layout, units = _LINEN[kind.__name__], cell.features
        if kind is linen.MGUCell and not cell.reset_gate:
            layout = layout._replace(biased=layout.inputs)
        if params is None and cell.scope is not None:
            params = cell.variables.get("params")
        if not isinstance(params, Mapping):
            raise ValueError(
                f"params must be the Linen cell's dict, but is {_checks.describe(params)}. "
                "Pass variables['params']."
            )
        params = linen.meta.unbox(dict(params))
    else:
        raise ValueError(
            f"cell must be one of Flax's own {', '.join(_LINEN)}, but is a {type(cell).__name__}. "
            "For an RNN pass rnn.cell, and write other equations as a jrnn.GatedCell."
        )
    flat = {"/".join(map(str, path)): x for path, x in traverse_util.flatten_dict(params).items()}
    _check_nothing_is_lost(cell, units, flat)
    ours = _equivalent_cell(cell, layout.cell_type, units)
    input_kernel, recurrent_kernel, *biases = _read_dense_layers(flat, layout, ours)
    if getattr(cell, "residual", False):
        recurrent_kernel = recurrent_kernel + np.eye(units, dtype=recurrent_kernel.dtype)
    return ours, cell_params(ours, input_kernel, recurrent_kernel, *biases)


def _linen_fields(cell: Any) -> list[str]:
    """A subclass may give these other defaults, since their values are read from the cell."""
    fields = dataclasses.fields(cell) if dataclasses.is_dataclass(cell) else ()
    return [field.name for field in fields]


def _check_nothing_is_lost(source: Any, units: int, flat: dict[str, Any]) -> None:
    if learned := [key for key in flat if key.startswith(("activation_fn/", "gate_fn/"))]:
        raise ValueError(
            f"The cell's activation has the parameters {listed(learned)}, which jrnn's cells can't "
            "hold. Convert the cell with a plain function in its place, and without those "
            "parameters. To train them, write a jrnn.GatedCell."
        )
    if source.carry_init is None:
        return
    with jax.ensure_compile_time_eval():
        carry = _checks.concrete(source.carry_init(jax.random.key(0), (1, units), jnp.float32))
    if carry is None or carry.any():
        raise ValueError(
            "carry_init draws a state that isn't zero, but jrnn's cells start from zero. "
            "Convert a cell without it, and pass the state to jrnn.run."
        )


def _equivalent_cell(source: Any, cell_type: type[GatedCell], units: int) -> GatedCell:
    if cell_type is ElmanCell:
        return ElmanCell(units, activation=source.activation_fn)
    options = {"state_activation": source.activation_fn, "gate_activation": source.gate_fn}
    if cell_type is MGUCell:
        options["reset_gate"] = bool(source.reset_gate)
    return cell_type(units, **options)


def _read_dense_layers(flat: dict[str, Any], layout: _Layout, cell: GatedCell) -> list[AnyArray]:
    """The input kernel, the recurrent kernel, and the bias of each side."""
    inputs, hiddens = layout.inputs.split(), layout.hiddens.split()
    keys = [f"{name}/kernel" for name in inputs + hiddens]
    keys += [f"{name}/bias" for name in layout.biased.split()]
    fix = "Pass the cell's own part, such as variables['params']['cell'] for a cell in an RNN."
    check_keys("params", flat, keys, fix)
    first = read(keys[0], flat[keys[0]], rank=2)
    input_size = len(first)
    width = cell.num_gates * cell.hidden_size // len(inputs)
    because = f"the cell has {cell.hidden_size} features and inputs of size {input_size}"

    def joined(names: list[str], kind: str, shape: tuple[int, ...]) -> AnyArray:
        blocks = [
            read_shaped(key, flat.get(key, np.zeros(shape, first.dtype)), shape, because)
            for key in (f"{name}/{kind}" for name in names)
        ]
        return join(blocks)

    return [
        joined(inputs, "kernel", (input_size, width)),
        joined(hiddens, "kernel", (cell.hidden_size, width)),
        joined(inputs, "bias", (width,)),
        joined(hiddens, "bias", (width,)),
    ]
