"""Typed nodes, and the functions that make them. `operations.py` lists their kinds."""

import dataclasses
import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from pallas_kernels.recurrence.ir import index_maps
from pallas_kernels.recurrence.ir.index_maps import IndexMap, NotAffineError
from pallas_kernels.recurrence.ir.operations import (
    BOOL,
    COMPARISONS,
    FLOAT,
    INTEGER,
    REDUCTIONS,
    ROW,
    Numbers,
    Product,
    word_count,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A value of a step. All come from `make_node`, so two that are computed alike are one object.

    Attributes:
        parameter: Whatever else the operation needs: an input's name, a constant's value, a power's
            exponent, an index map, the widths of a reduction's operands, or one of the classes of
            `operations.py`.
    """

    operation: str
    dtype: np.dtype
    shape: tuple[int, ...]
    operands: tuple["Node", ...] = dataclasses.field(repr=False)
    parameter: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """A slice's number of units."""
        return self.shape[0] if self.shape else ROW

    @property
    def mixes_units(self) -> bool:
        return self.operation in ("product", "gather", "fold") or self.operation in REDUCTIONS


_nodes: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def make_node(
    operation: str,
    dtype: Any,
    shape: tuple[int, ...],
    operands: Iterable[Node] = (),
    parameter: Any = None,
) -> Node:
    """The one node with these attributes."""
    operands = tuple(operands)
    # == would confuse 0.0 with -0.0, and miss a NaN
    key = parameter.tobytes() if operation == "constant" else parameter
    node = Node(operation, dtype, shape, operands, parameter)
    return _nodes.setdefault((operation, dtype, shape, operands, key), node)


def with_operands(node: Node, operands: Iterable[Node]) -> Node:
    return make_node(node.operation, node.dtype, node.shape, operands, node.parameter)


def constant(value: Any, dtype: Any = FLOAT) -> Node:
    return make_node("constant", np.dtype(dtype), (), parameter=np.asarray(value, dtype)[()])


def known_array(values: np.ndarray) -> Node:
    """A flat array that is known while compiling."""
    numbers = Numbers.of(values)
    if numbers.data == numbers.data[: numbers.dtype.itemsize] * values.size:
        return constant(numbers.make()[0], numbers.dtype)
    return make_node("array", numbers.dtype, (values.size,), parameter=numbers)


def is_zero(node: Node) -> bool:
    return node.operation == "constant" and bool(node.parameter == 0)


def make_input(name: Hashable, width: int, dtype: np.dtype = FLOAT) -> Node:
    return make_node("input", dtype, (width,) if width else (), parameter=name)


def elementwise(
    operation: str, dtype: np.dtype, operands: Sequence[Node], parameter: Any = None
) -> Node:
    """An operation on flat arrays or on slices, which are all as wide, or else `ROW`."""
    return make_node(operation, dtype, max(x.shape for x in operands), operands, parameter)


def apply(operation: str, *operands: Node) -> Node:
    """An elementwise operation whose result has the type of its last operand, or compares."""
    dtype = BOOL if operation in COMPARISONS else operands[-1].dtype
    return elementwise(operation, dtype, operands)


def convert(node: Node, dtype: np.dtype) -> Node:
    return node if node.dtype == dtype else elementwise("convert_element_type", dtype, [node])


def reinterpret(node: Node, dtype: np.dtype) -> Node:
    """The same bits as another type. A boolean's word is 0 or 1."""
    if {node.dtype.kind, dtype.kind} != {"f", "i"}:
        return convert(node, dtype)
    is_undone = node.operation == "bitcast_convert_type"
    return node.operands[0] if is_undone else elementwise("bitcast_convert_type", dtype, [node])


def to_words(node: Node) -> list[Node]:
    """A number's bits as int32, the lowest first. That is how threads exchange any type."""
    if word_count(node.dtype) == 1:
        return [reinterpret(node, INTEGER)]
    if node.operation == "from_words":
        return list(node.operands)
    return [elementwise("word", INTEGER, [node], index) for index in (0, 1)]


def from_words(words: Sequence[Node], dtype: np.dtype) -> Node:
    """`to_words` undone."""
    if len(words) == 1:
        return reinterpret(words[0], dtype)
    return elementwise("from_words", dtype, words)


def combine(operation: str, terms: Sequence[Node]) -> Node:
    """All the terms, joined in a tree so that the joins don't wait for one another."""
    if not (half := len(terms) // 2):
        return terms[0]
    return apply(operation, combine(operation, terms[:half]), combine(operation, terms[half:]))


def where(condition: Node | None, chosen: Node, other: Node | None = None) -> Node:
    """`chosen` if there is no condition, or if it holds. `other` is zero by default."""
    if condition is None:
        return chosen
    return apply("select_n", condition, other or constant(0, chosen.dtype), chosen)


def view(node: Node, indices: IndexMap) -> Node:
    """Some entries of a flat array."""
    if not node.shape or indices == index_maps.run(0, node.size):
        return node
    if node.operation == "view":
        try:
            return view(node.operands[0], index_maps.compose(node.parameter, indices))
        except NotAffineError:
            pass
    return make_node("view", node.dtype, (indices.size,), [node], indices)


def place(size: int, parts: Sequence[tuple[IndexMap | None, Node]]) -> Node:
    """A flat array with each part in its region. A last part with no region fills the rest."""
    regions, operands = zip(*parts, strict=True)
    if regions[0] in (None, index_maps.run(0, size)):
        return operands[0]
    return make_node("place", operands[0].dtype, (size,), operands, regions)


def reduce(
    operation: str, operands: Sequence[Node], widths: Sequence[int], dtype: Any = None
) -> Node:
    """A reduction of all the entries of its operands. A `ROW` operand is repeated to its width."""
    return make_node(operation, dtype or operands[0].dtype, (), operands, tuple(widths))


def deviations_of(total: Node) -> Node:
    """The squared deviations from their mean of the terms that a sum adds up."""
    return reduce("reduce_deviations", total.operands, total.parameter)


def multiply(product: Product, operands: Sequence[Node]) -> list[Node]:
    """The slices that come out of a product."""
    whole = make_node("product", FLOAT, (), operands, product)
    return [make_node("result", FLOAT, (n,), [whole], i) for i, n in enumerate(product.outer)]


def squared(node: Node) -> Node | None:
    """What a node is the square of, if it is one."""
    squares = (
        node.operation == "square"
        or (node.operation == "integer_pow" and node.parameter == 2)
        or (node.operation == "mul" and node.operands[0] is node.operands[1])
    )
    return node.operands[0] if squares else None


def block_shape(matmul: Node) -> tuple[int, ...]:
    """The entries that go into one block of a matmul, and those that come out."""
    return matmul.operands[1].shape[-2:][:: -1 if matmul.parameter.transposed else 1]


def block_count(matmul: Node) -> int:
    return matmul.size // block_shape(matmul)[1]
