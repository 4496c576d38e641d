"""Graphs of scalar operations, which one thread can run, and what can be told from them."""

import dataclasses
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

FLOAT, INTEGER, BOOL = np.dtype("float32"), np.dtype("int32"), np.dtype("bool")

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
CASTS = {"convert_element_type", "bitcast_convert_type"}
_STEPS = {*COMPARISONS, "is_finite", "sign", "floor", "ceil", "round"}  # the value jumps
_KINKS = {"max", "min", "clamp", "abs"}  # the slope jumps
# A sigmoid made from tanh is off by up to 1e-5 however small it is, which these would magnify.
_MAGNIFYING = {"log", "log1p", "div", "pow", "sqrt", "rsqrt", "integer_pow"}


class NotElementwiseError(ValueError):
    """The function mixes units or rows, or uses something that a thread can't do."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A scalar. Nodes come from `make_node`, so two that are computed alike are one object.

    Attributes:
        operation: `"input"`, `"constant"`, or the name of a JAX primitive.
        dtype: The type of the result.
        operands: What the primitive is applied to.
        parameter: An input's number, a constant's value, a power's exponent, or a way of rounding.
    """

    operation: str
    dtype: np.dtype
    operands: tuple["Node", ...] = dataclasses.field(repr=False)
    parameter: Any


_nodes: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def make_node(
    operation: str, dtype: np.dtype, operands: Iterable[Node] = (), parameter: Any = 0
) -> Node:
    """The one node with these attributes."""
    operands = tuple(operands)
    bits = np.asarray(parameter).tobytes()  # == would confuse 0.0 with -0.0, and miss a NaN
    node = Node(operation, dtype, operands, parameter)
    return _nodes.setdefault((operation, dtype, operands, bits), node)


def ancestors(outputs: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """The nodes that `outputs` need beyond the `known` ones, each after its operands."""
    seen, order = set(known), []
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, operands_done = stack.pop()
        if operands_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(operand, False) for operand in reversed(node.operands)]
    return order


def dependents(inputs: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """`inputs`, and all that depend on them through `nodes`, which are in `ancestors`' order."""
    found = set(inputs)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`outputs`, with some of the nodes that they need replaced."""
    new = dict(replacements)
    for node in ancestors(outputs, replacements):
        operands = (new[operand] for operand in node.operands)
        new[node] = make_node(node.operation, node.dtype, operands, node.parameter)
    return [new[output] for output in outputs]


def branch_points(outputs: Iterable[Node]) -> list[Node]:
    """The nodes whose value or slope may jump at the least change of an input."""
    nodes = ancestors(outputs)
    varying = dependents(_inputs(nodes), nodes)
    return [n for n in nodes if n in varying and (_is_step(n) or n.operation in _KINKS)]


def needs_precise_math(values: Sequence[Node], derivatives: Sequence[Node]) -> bool:
    """Whether the results may depend on the relative accuracy of a tiny sigmoid."""
    if any(map(_is_step, branch_points(values))):
        return True
    floats = [node for node in ancestors([*values, *derivatives]) if node.dtype == FLOAT]
    approximated = [node for node in floats if node.operation in ("tanh", "logistic")]
    inexact = dependents(_inputs(floats) + approximated, floats)
    return any(node.operation in _MAGNIFYING for node in inexact)


def _inputs(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.operation == "input"]


def _is_step(node: Node) -> bool:
    return node.operation in _STEPS or (node.operation in CASTS and node.dtype != FLOAT)
