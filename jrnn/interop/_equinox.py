"""Equinox's cells: kernels are transposed, and gates are in our order."""

from typing import Any

from jrnn.cells import GatedCell, GRUCell, LSTMCell
from jrnn.cells._gated import Weights
from jrnn.interop._subclasses import known_type
from jrnn.interop._weights import cell_params, read_shaped


def from_equinox(cell: Any) -> tuple[GatedCell, Weights]:
    """Converts Equinox's `LSTMCell` or `GRUCell`.

    Equinox's LSTM state `(h, c)` is jrnn's `LSTMState(h=, c=)`. It works under `jit`, `vmap` and
    `grad`, so an Equinox model can keep its cell and convert it in each call.

    Args:
        cell: The Equinox cell, with `weight_ih [G·H, D]` and `weight_hh [G·H, H]`.

    Returns:
        A cell and its parameters.

    Raises:
        ValueError: For other modules, and for subclasses that override `__call__`.

    Examples:
        >>> import jax, jrnn
        >>> import equinox
        >>> source = equinox.nn.GRUCell(3, 8, key=jax.random.key(0))
        >>> cell, params = jrnn.interop.from_equinox(source)
        >>> cell, params["input_kernel"].shape
        (GRUCell(hidden_size=8), (3, 24))
    """
    from equinox import nn

    kind = known_type(cell, [nn.LSTMCell, nn.GRUCell])
    if kind is None:
        raise ValueError(
            "cell must be Equinox's LSTMCell or GRUCell, but is a "
            f"{type(cell).__module__}.{type(cell).__name__}. Pass the cell inside your model."
        )
    units, use_bias = cell.hidden_size, bool(cell.use_bias)
    ours = (LSTMCell if kind is nn.LSTMCell else GRUCell)(units, use_bias=use_bias)
    width = ours.num_gates * units
    because = f"the cell has {units} units and inputs of size {cell.input_size}"

    def weight(name: str, *shape: int) -> Any:
        return read_shaped(name, getattr(cell, name), shape, because)

    kernels = weight("weight_ih", width, cell.input_size).T, weight("weight_hh", width, units).T
    biases = [weight("bias", width)] if use_bias else []
    others = {"candidate_bias": weight("bias_n", units)} if use_bias and kind is nn.GRUCell else {}
    return ours, cell_params(ours, *kernels, *biases, **others)
