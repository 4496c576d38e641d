"""What the formats share: reading arrays, and putting their gates in jrnn's order.

Concrete weights stay in NumPy, which compiles nothing. Traced ones, under `jit`, stay traced.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrnn import _checks
from jrnn._checks import AnyArray, Shape
from jrnn._errors import ShapeError
from jrnn.cells import GatedCell, GRUCell
from jrnn.cells._gated import Weights
from jrnn.cells._mgu import MGUCell

# One letter a gate, by the number of gates. A format describes its own order in these letters.
GATE_ORDER = {1: "h", 2: "fn", 3: "rzn", 4: "ifgo"}


def read(name: str, value: Any, *, rank: int) -> AnyArray:
    """A checked weight. 16-bit types are widened, so that adding two biases rounds nothing."""
    array = _checks.array(name, value)
    array = array if isinstance(array, jax.core.Tracer) else np.asarray(array)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(
            f"{name} must be floating point, but has type {array.dtype}. "
            "Dequantise the weights first."
        )
    if array.ndim != rank or array.size == 0:
        raise ShapeError(f"{name} has shape {array.shape}, but must have {rank} non-empty axes.")
    return array if array.dtype == np.float64 else array.astype(np.float32)


def read_shaped(name: str, value: Any, shape: Shape, because: str) -> AnyArray:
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


def join(blocks: Sequence[AnyArray]) -> AnyArray:
    """Concatenates weights along their last axis."""
    if any(isinstance(block, jax.core.Tracer) for block in blocks):
        with jax.numpy_dtype_promotion("standard"):
            return jnp.concatenate(blocks, axis=-1)
    return np.concatenate(blocks, axis=-1)


def cell_params(
    cell: GatedCell,
    input_kernel: AnyArray,
    recurrent_kernel: AnyArray,
    input_bias: AnyArray | None = None,
    recurrent_bias: AnyArray | None = None,
    *,
    order: str | None = None,
    **others: AnyArray,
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
    own_order, units = GATE_ORDER[cell.num_gates], cell.hidden_size
    starts = [(order or own_order).index(letter) * units for letter in own_order]

    def reorder(array: AnyArray) -> AnyArray:
        return join([array[..., start : start + units] for start in starts])

    params = {"input_kernel": reorder(input_kernel), "recurrent_kernel": reorder(recurrent_kernel)}
    if input_bias is not None:
        params["bias"] = reorder(input_bias)
    if recurrent_bias is not None:
        second = reorder(recurrent_bias)
        if _resets_candidate_bias(cell):  # a gate scales this part, so it stays apart
            params["candidate_bias"] = second[-units:]
            second = join([second[:-units], np.zeros(units, second.dtype)])
        params["bias"] = params["bias"] + second
    return {name: jnp.asarray(value) for name, value in (params | others).items()}


def _resets_candidate_bias(cell: GatedCell) -> bool:
    if isinstance(cell, MGUCell):
        return cell.reset_gate
    return isinstance(cell, GRUCell) and cell.reset_after


def peepholes(*vectors: AnyArray) -> dict[str, Any]:
    """The LSTM's parameters for the peepholes of i, f and o, given in that order."""
    return dict(zip(("input_peephole", "forget_peephole", "output_peephole"), vectors, strict=True))
