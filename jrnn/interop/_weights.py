"""What the formats share: reading arrays, and putting their gates in jrnn's order."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from jrnn import _checks
from jrnn._checks import Shape
from jrnn._errors import ShapeError
from jrnn.cells import GatedCell, GRUCell
from jrnn.cells._gated import Weights

# One letter a gate, by the number of gates. A format describes its own order in these letters.
GATE_ORDER = {1: "h", 3: "rzn", 4: "ifgo"}


def read(name: str, value: Any, *, rank: int) -> np.ndarray:
    """A weight in NumPy. 16-bit types are widened, so that adding two biases rounds nothing."""
    array = np.asarray(_checks.array(name, value))
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(
            f"{name} must be floating point, but has type {array.dtype}. "
            "Dequantise the weights first."
        )
    if array.ndim != rank or array.size == 0:
        raise ShapeError(f"{name} has shape {array.shape}, but must have {rank} non-empty axes.")
    return array if array.dtype == np.float64 else array.astype(np.float32)


def read_shaped(name: str, value: Any, shape: Shape, because: str) -> np.ndarray:
    """`read`, for a weight whose shape follows from what `because` says."""
    array = read(name, value, rank=len(shape))
    _checks.shape(name, array, shape, f"{because}, so it must be {shape}", "Check the source.")
    return array


def check_keys(name: str, given: Collection[str], expected: Collection[str], fix: str) -> None:
    """Refuses missing and surplus keys, by name."""
    missing = [key for key in expected if key not in given]
    surplus = [key for key in given if key not in expected]
    faults = [f"lacks {listed(missing)}"] if missing else []
    faults += [f"has the surplus {listed(surplus)}"] if surplus else []
    if faults:
        raise ValueError(f"{name} {' and '.join(faults)}. {fix}")


def listed(names: Collection[str], most: int = 6) -> str:
    """The first few names, for an error message."""
    shown = ", ".join(map(repr, list(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def unsupported_activation(option: str, given: Any, expected: str) -> ValueError:
    """The error for an LSTM or a GRU with functions other than sigmoid and tanh."""
    return ValueError(
        f"{option} is {getattr(given, '__name__', given)}, but jrnn's LSTM and GRU use {expected} "
        "there. Write these equations as a jrnn.GatedCell."
    )


def cell_params(
    cell: GatedCell,
    input_kernel: np.ndarray,
    recurrent_kernel: np.ndarray,
    input_bias: np.ndarray | None = None,
    recurrent_bias: np.ndarray | None = None,
    *,
    order: str | None = None,
    **others: np.ndarray,
) -> Weights:
    """The parameters of `cell`, from arrays whose last axis holds the gates.

    Args:
        cell: The cell that the weights are for.
        input_kernel: `[D, G·H]`.
        recurrent_kernel: `[H, G·H]`.
        input_bias: `[G·H]`, if the cell has a bias.
        recurrent_bias: A second bias `[G·H]`, which some formats add to `h·R`.
        order: The gates of these arrays in the letters of `GATE_ORDER`, if they differ from it.
        **others: Further parameters, which have no gates.
    """
    own_order = GATE_ORDER[cell.num_gates]

    def reorder(array: np.ndarray) -> np.ndarray:
        gates = dict(zip(order or own_order, np.split(array, cell.num_gates, axis=-1), strict=True))
        return np.concatenate([gates[letter] for letter in own_order], axis=-1)

    params = {"input_kernel": reorder(input_kernel), "recurrent_kernel": reorder(recurrent_kernel)}
    if input_bias is not None:
        second = np.zeros_like(input_bias) if recurrent_bias is None else reorder(recurrent_bias)
        if isinstance(cell, GRUCell) and cell.reset_after:  # r scales this part, so it stays apart
            params["candidate_bias"] = second[-cell.hidden_size :].copy()
            second[-cell.hidden_size :] = 0
        params["bias"] = reorder(input_bias) + second
    return {name: jnp.asarray(value) for name, value in (params | others).items()}


def peepholes(*vectors: np.ndarray) -> dict[str, Any]:
    """The LSTM's parameters for the peepholes of i, f and o, given in that order."""
    return dict(zip(("input_peephole", "forget_peephole", "output_peephole"), vectors, strict=True))
