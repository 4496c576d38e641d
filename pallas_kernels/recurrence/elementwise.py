"""Proves that a jaxpr on `[B, H]` arrays is elementwise, and turns it into a graph of scalars.

Every array in the jaxpr gets a type: the axes that it varies along. An equation passes only if a
rule here shows that each entry of its result belongs to one row and unit, and reads no others.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from pallas_kernels.recurrence.evaluation import OPERATIONS
from pallas_kernels.recurrence.expression import (
    BOOL,
    CASTS,
    COMPARISONS,
    FLOAT,
    INTEGER,
    Node,
    NotElementwiseError,
    make_node,
)

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
# These only move or copy entries.
_MOVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice"),
    *("copy", "stop_gradient", "name"),
}
_REDUCTIONS = {"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}
_TAKE_BOOLS = {"and", "or", "xor", "not", "select_n", *CASTS}


class Axis(enum.Enum):
    """What an array's entries may differ by."""

    ROW = enum.auto()
    UNIT = enum.auto()


UNIFORM: tuple[Axis, ...] = ()
PER_UNIT = (Axis.ROW, Axis.UNIT)


class Typed(NamedTuple):
    """An array of the jaxpr.

    Attributes:
        node: How each entry is computed.
        axes: The axes that the entries run through in row-major order, the slowest first, so that a
            reshape doesn't change them. An array that varies has one entry for each row and unit. A
            `UNIFORM` one has any shape, and the same value throughout.
    """

    node: Node
    axes: tuple[Axis, ...]


# An array that no rule covers is an error only if an output needs it. So it is kept as the reason.
Result = Typed | str


def from_jaxpr(closed: Any, inputs: Sequence[Node], shape: tuple[int, int]) -> list[Node]:
    """The outputs of a jaxpr between arrays of `shape`, as functions of one entry's `inputs`.

    Raises:
        NotElementwiseError: If the jaxpr can't be shown to be such a function.
    """
    sizes = dict(zip(PER_UNIT, shape, strict=True))
    results = _read_jaxpr(closed, [Typed(node, PER_UNIT) for node in inputs], sizes)
    outputs = []
    for result, aval in zip(results, closed.out_avals, strict=True):
        if isinstance(result, str):
            raise NotElementwiseError(result)
        if aval.shape != shape:
            raise NotElementwiseError("returns a state of another shape")
        if result.axes not in (UNIFORM, PER_UNIT):
            raise NotElementwiseError("mixes units and rows in `transpose`")
        outputs.append(result.node)
    return outputs


def _read_jaxpr(closed: Any, inputs: Sequence[Result], sizes: Mapping[Axis, int]) -> list[Result]:
    jaxpr = getattr(closed, "jaxpr", closed)
    arrays = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        arrays[variable] = _constant(value, variable.aval)

    def read(variable: Any) -> Result:
        if isinstance(variable, Literal):
            return _constant(variable.val, variable.aval)
        return arrays[variable]

    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        operands = list(map(read, equation.invars))
        if name in _CALLS:
            results = _read_jaxpr(options.get("jaxpr", options.get("call_jaxpr")), operands, sizes)
        elif equation.effects:
            raise NotElementwiseError(f"has a side effect in `{name}`")
        else:
            results = [_read_equation(equation, operands, sizes)] * len(equation.outvars)
        arrays |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _constant(value: Any, aval: Any) -> Result:
    if isinstance(value, jax.core.Tracer):
        return "closes over a traced array; make it a unit parameter"
    entries = np.asarray(value, aval.dtype).ravel()
    if not entries.size or entries.tobytes() != entries[0].tobytes() * entries.size:
        return "closes over an array; make it a unit parameter"
    return Typed(make_node("constant", entries.dtype, parameter=entries[0]), UNIFORM)


def _read_equation(equation: Any, results: list[Result], sizes: Mapping[Axis, int]) -> Result:
    name, operands = equation.primitive.name, []
    for result in results:
        if isinstance(result, str):
            return result
        operands.append(result)
    try:
        if name in OPERATIONS:
            nodes = [operand.node for operand in operands]
            return Typed(_apply(equation, nodes), _common_axes(equation, operands))
        if name in _MOVES or name in _REDUCTIONS:
            return Typed(operands[0].node, _moved_axes(equation, operands[0].axes, sizes))
    except NotElementwiseError as error:
        return str(error)
    return f"uses `{name}`, which mixes units or has no kernel rule"


def _mixing(equation: Any) -> NotElementwiseError:
    return NotElementwiseError(f"mixes units or rows in `{equation.primitive.name}`")


def _common_axes(equation: Any, operands: list[Typed]) -> tuple[Axis, ...]:
    """The type of an elementwise primitive's result. Operands that vary must be laid out alike."""
    layouts = {
        (operand.axes, variable.aval.shape)
        for operand, variable in zip(operands, equation.invars, strict=True)
        if operand.axes != UNIFORM
    }
    if not layouts:
        return UNIFORM
    axes, shape = layouts.pop()
    if layouts or shape != equation.outvars[0].aval.shape:
        raise _mixing(equation)
    return axes


def _moved_axes(
    equation: Any, axes: tuple[Axis, ...], sizes: Mapping[Axis, int]
) -> tuple[Axis, ...]:
    """The type of an array after it is moved, or reduced over dimensions of size 1."""
    if axes == UNIFORM and equation.primitive.name in _MOVES:
        return UNIFORM
    shape = equation.invars[0].aval.shape
    if math.prod(shape) != math.prod(equation.outvars[0].aval.shape):
        raise _mixing(equation)
    order = [dimension for dimension in _dimension_order(equation) if shape[dimension] != 1]
    if order == sorted(order):
        return axes
    if [size for size in shape if size != 1] == [sizes[axis] for axis in axes]:
        return axes[::-1]
    raise _mixing(equation)


def _dimension_order(equation: Any) -> Sequence[int]:
    """The operand's dimensions in the order that the result has them, or none if that is kept."""
    match equation.primitive.name:
        case "transpose":
            return equation.params["permutation"]
        case "reshape":
            return equation.params["dimensions"] or ()
        case "broadcast_in_dim":
            return np.argsort(equation.params["broadcast_dimensions"]).tolist()
    return ()


def _apply(equation: Any, operands: list[Node]) -> Node:
    """The node for an elementwise primitive."""
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    if name == "convert_element_type":
        return _convert(operands[0], dtype)
    parameter = int(equation.params.get("y", equation.params.get("rounding_method", 0)))
    if name not in _TAKE_BOOLS and operands[0].dtype == BOOL:
        operands = [_convert(operand, INTEGER) for operand in operands]
        result_type = BOOL if name in COMPARISONS else INTEGER
        return _convert(_checked_node(name, result_type, operands, parameter), dtype)
    if name in ("pow", "mul"):  # their operands may have other types than their results
        operands = [_convert(operand, dtype) for operand in operands]
    return _checked_node(name, dtype, operands, parameter)


def _convert(node: Node, dtype: np.dtype) -> Node:
    """A cast. That of a constant is done here, since a Python scalar may be 64 bits wide."""
    if node.dtype == dtype:
        return node
    if node.operation == "constant":
        with np.errstate(all="ignore"):
            value = node.parameter.astype(dtype)
        if jnp.issubdtype(dtype, jnp.floating) or value == node.parameter:
            return make_node("constant", dtype, parameter=value)
    return _checked_node("convert_element_type", dtype, [node])


def _checked_node(name: str, dtype: np.dtype, operands: list[Node], parameter: int = 0) -> Node:
    for used in (dtype, *(operand.dtype for operand in operands)):
        if used not in (FLOAT, INTEGER, BOOL):
            raise NotElementwiseError(f"computes in {used}, and the kernel's arithmetic is float32")
    return make_node(name, dtype, operands, parameter)
