"""Flax's own cells: one dense layer for each gate and side, or one for each side."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrnn import _checks
from jrnn.cells import ElmanCell, GatedCell, GRUCell, LSTMCell
from jrnn.cells._gated import Weights
from jrnn.interop._weights import cell_params, check_keys, read, read_shaped, unsupported_activation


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
    """Converts Flax's `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`, Linen or NNX.

    The cell's `dtype` is an argument of `jrnn.run`. `residual=True` becomes an identity matrix
    added to the recurrent kernel.

    Args:
        cell: The Flax cell. For an `RNN`, pass `rnn.cell`.
        params: A Linen cell's own `"params"` dict, with entries such as `ii/kernel [D, H]`. An NNX
            cell or a bound Linen cell holds its own.

    Returns:
        A cell and its parameters.

    Raises:
        ValueError: For other cells, an LSTM or a GRU with its own `gate_fn` or `activation_fn`, a
            `carry_init` that isn't zero, and missing or surplus parameters.

    Examples:
        >>> import jrnn
        >>> from flax import nnx
        >>> cell, params = jrnn.interop.from_flax(nnx.GRUCell(3, 8, rngs=nnx.Rngs(0)))
        >>> cell, params["input_kernel"].shape
        (GRUCell(hidden_size=8), (3, 24))
    """
    from flax import linen, nnx, traverse_util

    name = type(cell).__name__
    if name in _NNX and type(cell) is getattr(nnx, name):
        if params is not None:
            raise ValueError("params is for Linen's cells, but an NNX cell holds its own. Omit it.")
        layout, units = _NNX[name], cell.hidden_features
        params = nnx.to_pure_dict(nnx.state(cell, nnx.Param))
    elif name in _LINEN and type(cell) is getattr(linen, name):
        layout, units = _LINEN[name], cell.features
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
            f"cell must be one of Flax's own {', '.join(_LINEN)}, but is a {name}. "
            "For an RNN pass rnn.cell, and write other equations as a jrnn.GatedCell."
        )
    ours = _equivalent_cell(cell, layout.cell_type, units)
    flat = traverse_util.flatten_dict(params, sep="/")
    input_kernel, recurrent_kernel, *biases = _read_dense_layers(flat, layout, ours)
    if getattr(cell, "residual", False):
        recurrent_kernel += np.eye(units, dtype=recurrent_kernel.dtype)
    return ours, cell_params(ours, input_kernel, recurrent_kernel, *biases)


def _equivalent_cell(source: Any, cell_type: type[GatedCell], units: int) -> GatedCell:
    if source.carry_init and source.carry_init(jax.random.key(0), (1, units), jnp.float32).any():
        raise ValueError(
            "carry_init draws a state that isn't zero, but jrnn's cells start from zero. "
            "Convert a cell without it, and pass the state to jrnn.run."
        )
    if cell_type is ElmanCell:
        return ElmanCell(units, activation=source.activation_fn)
    for option, expected in (("gate_fn", jax.nn.sigmoid), ("activation_fn", jnp.tanh)):
        if getattr(source, option) is not expected:
            raise unsupported_activation(option, getattr(source, option), expected.__name__)
    return cell_type(units)


def _read_dense_layers(flat: dict[str, Any], layout: _Layout, cell: GatedCell) -> list[np.ndarray]:
    """The input kernel, the recurrent kernel, and the bias of each side."""
    inputs, hiddens = layout.inputs.split(), layout.hiddens.split()
    keys = [f"{name}/kernel" for name in inputs + hiddens]
    keys += [f"{name}/bias" for name in layout.biased.split()]
    fix = "Pass the cell's own part, such as variables['params']['cell'] for a cell in an RNN."
    check_keys("params", flat, keys, fix)
    input_size = len(read(keys[0], flat[keys[0]], rank=2))
    width = cell.num_gates * cell.hidden_size // len(inputs)
    because = f"the cell has {cell.hidden_size} features and inputs of size {input_size}"

    def joined(names: list[str], kind: str, shape: tuple[int, ...]) -> np.ndarray:
        blocks = [
            read_shaped(key, flat.get(key, np.zeros(shape, np.float32)), shape, because)
            for key in (f"{name}/{kind}" for name in names)
        ]
        return np.concatenate(blocks, axis=-1)

    return [
        joined(inputs, "kernel", (input_size, width)),
        joined(hiddens, "kernel", (cell.hidden_size, width)),
        joined(inputs, "bias", (width,)),
        joined(hiddens, "bias", (width,)),
    ]
