"""The kinds of node, and the parameters that they have.

A program's nodes stand for less and less as it is compiled:

| a node is | from phase | its shape | its operation |
| --- | --- | --- | --- |
| an array of the batch | trace | the caller's | any JAX primitive, or `matmul` |
| an array of one row | unbatch | that, less the rows | a primitive with a rule, or `matmul` |
| the same, flattened | lower | `[size]` | elementwise, `view`, `place`, `matmul`, a reduction |
| a slice | cut_into_slices | `[width]` | elementwise, `product`, `result`, `gather`, a reduction |

A *slice* is some entries of a row's array that are computed alike, such as one gate. Its entries
are its *units*, and a thread holds the same units of every slice. So only products, gathers and
reductions make threads meet. From `lower` on, a node of shape `[]` is one number that all the units
of a row share, such as a mean, and its width is `ROW`.

`input` and `constant` nodes are at every level. An `array` is a constant that the step closes over.
"""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from pallas_kernels.recurrence.ir.index_maps import IndexMap

FLOAT, INTEGER, BOOL = np.dtype("float32"), np.dtype("int32"), np.dtype("bool")
HALVES = np.dtype(jnp.bfloat16), np.dtype(jnp.float16)
ROW = 0

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
CASTS = {"convert_element_type", "bitcast_convert_type"}
# Over a whole row. The last is the sum of the squared deviations from the mean.
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_deviations"}
# A `view` reads its operand through an index map. A `place` writes each operand through one.
MOVES = {"view", "place"}

_PRESETS = jax.lax.DotAlgorithmPreset
_ROUNDING_PRECISIONS = {
    *(jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH),
    *(_PRESETS.DEFAULT, _PRESETS.TF32_TF32_F32, _PRESETS.BF16_BF16_F32),
}


class NotFusableError(ValueError):
    """The step does something that the kernels can't. The message goes on from "the step"."""


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def register_type(dtype: Any) -> np.dtype:
    """The type in which a thread holds this one. A 16-bit float is widened.

    Raises:
        NotFusableError: If there is none.
    """
    if dtype not in (FLOAT, INTEGER, BOOL, *HALVES):
        raise NotFusableError(f"computes in {dtype}, and the kernel's arithmetic is float32")
    return FLOAT if dtype in HALVES else np.dtype(dtype)


def storage_type(dtype: Any) -> np.dtype:
    """The type in which a kernel reads or writes this one."""
    return INTEGER if register_type(dtype) == BOOL else np.dtype(dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """An input or a closed-over array of one trace: its JAX type, and the array if there is one."""

    aval: Any
    value: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    """One result of a jaxpr's equation, and the calls that it was in, from the innermost."""

    equation: Any
    index: int
    callers: tuple[Any, ...]

    @property
    def aval(self) -> Any:
        return self.equation.outvars[self.index].aval

    @property
    def line(self) -> str:
        """The file and the line of the user's code that made it, or that called into JAX for it."""
        equations = self.equation, *self.callers
        places = (source_info_util.summarize(each.source_info) for each in equations)
        found = re.search(r"[^/\\\n]*?:\d+(?=\S* \()", "\n".join(places))
        return found[0] if found else "an unknown line"

    def __getitem__(self, name: str) -> Any:
        return self.equation.params[name]


@dataclasses.dataclass(frozen=True)
class Matmul:
    """`operand [..., inner] @ matrix [inner, outer]`, for a matrix that all steps share.

    A matrix `[blocks, inner, outer]` is block-diagonal, and takes `[..., blocks, inner]`.

    Attributes:
        dtype: The type that both are rounded to. The result is float32, or float64 if this is.
        precision: As for `lax.dot_general`.
        transposed: Whether the product is by the matrix's transpose.
        block: Where blocks are multiplied one by one, which one this is.
    """

    dtype: np.dtype
    precision: Any = jax.lax.Precision.DEFAULT
    transposed: bool = False
    block: int | None = None

    @property
    def exact(self) -> bool:
        """Whether float32 operands keep all their bits, where TF32 would round them."""
        asked = self.precision if type(self.precision) is tuple else [self.precision]
        return self.dtype == FLOAT and not _ROUNDING_PRECISIONS.issuperset(asked)


@dataclasses.dataclass(frozen=True)
class MatrixLayout:
    """Which rows and columns of a matrix a `Product`'s slices meet.

    Attributes:
        blocks: How many blocks of the matrix the maps count through.
        block: If there is just one, which.
        inner, outer: A map for each slice that goes in, and for each that comes out.
    """

    matrix: str
    blocks: int
    block: int | None
    inner: tuple[IndexMap, ...]
    outer: tuple[IndexMap, ...]


@dataclasses.dataclass(frozen=True)
class Product:
    """A matmul of some slices, side by side, by a matrix of weights.

    Attributes:
        weights: The name of those weights, which no other product of the kernel has.
        inner, outer: The widths of the slices that go in, and of those that come out.
        dtype, exact: As for `Matmul`.
        transposed: Whether the weights are given as `[outer, inner]`.
    """

    weights: str
    inner: tuple[int, ...]
    outer: tuple[int, ...]
    dtype: np.dtype
    exact: bool = False
    transposed: bool = False
    layout: MatrixLayout | None = None
