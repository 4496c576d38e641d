"""The graph of one step, as a thread sees it, and what can be told from the graph.

A node stands for a *slice*: `width` numbers a row, one for each unit, that are all computed alike.
A gate is a slice, and so is an LSTM's c. A node of width `ROW` is one number a row, such as a mean.
Units mix only in a `"product"` and in a reduction.
"""

import dataclasses
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

FLOAT, INTEGER, BOOL = np.dtype("float32"), np.dtype("int32"), np.dtype("bool")
ROW = 0

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
CASTS = {"convert_element_type", "bitcast_convert_type"}
# Over a row. "spread" is the sum of the squared distances from the mean.
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_deviations"}
_STEPS = {*COMPARISONS, "is_finite", "sign", "floor", "ceil", "round"}  # the value jumps
_KINKS = {"max", "min", "clamp", "abs"}  # the slope jumps
# A sigmoid made from tanh is off by up to 1e-5 however small it is, which these would magnify.
_MAGNIFYING = {"log", "log1p", "div", "pow", "sqrt", "rsqrt", "integer_pow"}


class NotFusableError(ValueError):
    """The step does something that the kernels can't. The message goes on from "the step"."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A slice. Nodes come from `make_node`, so two that are computed alike are one object.

    Attributes:
        operation: `"input"`, `"constant"`, `"product"`, a product's `"result"`, one of
            `REDUCTIONS`, or the name of an elementwise JAX primitive.
        dtype: The type of the result.
        operands: What the operation is applied to.
        parameter: An input's name, a constant's value, a `Product`, a result's index, the widths
            of a reduction's operands, a power's exponent, or a way of rounding.
        width: The number of units.
    """

    operation: str
    dtype: np.dtype
    operands: tuple["Node", ...] = dataclasses.field(repr=False)
    parameter: Any
    width: int

    @property
    def mixes_units(self) -> bool:
        return self.operation == "product" or self.operation in REDUCTIONS


@dataclasses.dataclass(frozen=True)
class Product:
    """A matmul of some slices, side by side, by a matrix of weights.

    Attributes:
        weights: The name of the matrix.
        inner, outer: The widths of the slices that go in, and of those that come out.
        dtype: The type of the operands.
        exact: Whether float32 operands keep all their bits, where TF32 would round them.
        transposed: Whether the matrix is given as `[outer, inner]`.
    """

    weights: str
    inner: tuple[int, ...]
    outer: tuple[int, ...]
    dtype: np.dtype
    exact: bool = False
    transposed: bool = False

    def transpose(self) -> "Product":
        return dataclasses.replace(
            self, inner=self.outer, outer=self.inner, transposed=not self.transposed
        )


_nodes: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def make_node(
    operation: str,
    dtype: np.dtype,
    operands: Iterable[Node] = (),
    parameter: Any = 0,
    width: int | None = None,
) -> Node:
    """The one node with these attributes. An elementwise one is as wide as its operands."""
    operands = tuple(operands)
    if width is None:
        width = max((operand.width for operand in operands), default=ROW)
    # == would confuse 0.0 with -0.0, and miss a NaN
    key = parameter.tobytes() if operation == "constant" else parameter
    node = Node(operation, dtype, operands, parameter, width)
    return _nodes.setdefault((operation, dtype, operands, key, width), node)


def constant(value: Any, dtype: np.dtype = FLOAT) -> Node:
    return make_node("constant", dtype, parameter=np.asarray(value, dtype)[()])


def make_input(name: Hashable, width: int, dtype: np.dtype = FLOAT) -> Node:
    return make_node("input", dtype, parameter=name, width=width)


def apply(operation: str, *operands: Node) -> Node:
    """An elementwise operation whose result has the type of its last operand, or compares."""
    return make_node(operation, BOOL if operation in COMPARISONS else operands[-1].dtype, operands)


def convert(node: Node, dtype: np.dtype) -> Node:
    return node if node.dtype == dtype else make_node("convert_element_type", dtype, [node])


def where(condition: Node | None, chosen: Node, other: Node | None = None) -> Node:
    """`chosen` if there is no condition, or if it holds. `other` is zero by default."""
    if condition is None:
        return chosen
    return apply("select_n", condition, other or constant(0, chosen.dtype), chosen)


def multiply(product: Product, operands: Sequence[Node]) -> list[Node]:
    """The slices that come out of a product."""
    whole = make_node("product", FLOAT, operands, product, ROW)
    return [make_node("result", FLOAT, [whole], *each) for each in enumerate(product.outer)]


def reduce(operation: str, operands: Sequence[Node], widths: Sequence[int]) -> Node:
    """A reduction over all the units of some slices. A `ROW` operand is repeated to its width."""
    return make_node(operation, operands[0].dtype, operands, tuple(widths), ROW)


def deviations_of(total: Node) -> Node:
    """The spread of the units that a sum adds up."""
    return reduce("reduce_deviations", total.operands, total.parameter)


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


def frontier(outputs: Sequence[Node], known: Iterable[Node]) -> list[Node]:
    """The `known` nodes that computing `outputs` from them reads, constants aside."""
    known = set(known)
    read = [operand for node in ancestors(outputs, known) for operand in node.operands]
    wanted = dict.fromkeys([*outputs, *read])
    return [node for node in wanted if node in known and node.operation != "constant"]


def with_operands(node: Node, operands: Iterable[Node]) -> Node:
    own_width = node.mixes_units or node.operation in ("input", "result")
    width = node.width if own_width else None
    return make_node(node.operation, node.dtype, operands, node.parameter, width)


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`outputs`, with some of the nodes that they need replaced."""
    new = dict(replacements)
    for node in ancestors(outputs, replacements):
        new[node] = with_operands(node, (new[operand] for operand in node.operands))
    return [new[output] for output in outputs]


def branch_points(outputs: Iterable[Node]) -> list[Node]:
    """The nodes whose value or slope may jump at the least change of a float input."""
    nodes = ancestors(outputs)
    varying = dependents(_float_inputs(nodes), nodes)
    return [n for n in nodes if n in varying and (_is_step(n) or n.operation in _KINKS)]


def needs_precise_math(values: Sequence[Node], derivatives: Sequence[Node]) -> bool:
    """Whether the results may depend on the relative accuracy of a tiny sigmoid."""
    if any(map(_is_step, branch_points(values))):
        return True
    # A norm is no more sensitive than its largest terms.
    floats = [n for n in ancestors([*values, *derivatives]) if n.dtype == FLOAT and not _is_norm(n)]
    approximated = [node for node in floats if node.operation in ("tanh", "logistic")]
    inexact = dependents(_float_inputs(floats) + approximated, floats)
    return any(node.operation in _MAGNIFYING and _magnified(node) in inexact for node in floats)


def squared(node: Node) -> Node | None:
    """What a node is the square of, if it is one."""
    squares = (
        node.operation == "square"
        or (node.operation == "integer_pow" and node.parameter == 2)
        or (node.operation == "mul" and node.operands[0] is node.operands[1])
    )
    return node.operands[0] if squares else None


def _is_norm(node: Node) -> bool:
    return node.operation == "reduce_sum" and all(map(squared, node.operands))


def _magnified(node: Node) -> Node:
    return node.operands[-1 if node.operation == "div" else 0]


def _float_inputs(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.operation == "input" and node.dtype == FLOAT]


def _is_step(node: Node) -> bool:
    return node.operation in _STEPS or (node.operation in CASTS and node.dtype != FLOAT)
