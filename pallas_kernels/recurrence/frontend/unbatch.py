"""Finds a loop's rows, and reduces its program to that of one row.

An axis holds *rows* if the step treats all its entries alike and apart. To find out, the axis is
followed from a carry through the graph, in both directions, along each rule's parallel axes. Its
place in an array is noted as its stride, which a reshape doesn't change.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.recurrence.frontend.expand import PARTS_AND_WHOLES, expand
from pallas_kernels.recurrence.frontend.rules import describe, is_linear, kind_of, rule_of
from pallas_kernels.recurrence.ir.graph import ancestors, dependents, rewrite, users
from pallas_kernels.recurrence.ir.index_maps import row_major
from pallas_kernels.recurrence.ir.nodes import Node, make_node
from pallas_kernels.recurrence.ir.operations import NotFusableError
from pallas_kernels.recurrence.ir.program import INPUTS, OUTPUTS, Port, Program, nodes_of


class Batch(NamedTuple):
    """A caller's promise that every carry and every result has the rows as its first axis.

    Attributes:
        constants: Those of the caller's constants that differ from row to row. With a single row,
            nothing in the step shows that.
    """

    constants: Collection[Node] = ()


@dataclasses.dataclass(frozen=True)
class _RowAxis:
    """An axis of rows: its size, and its stride in each array that has it."""

    size: int
    strides: Mapping[Node, int]

    def axis_in(self, node: Node) -> tuple[int, int]:
        """The axis of a node's shape that it is a part of, and its stride along that axis."""
        stride = self.strides[node]
        for axis, (size, unit) in enumerate(zip(node.shape, row_major(node.shape), strict=True)):
            if stride % unit == 0 and size * unit % (stride * self.size) == 0:
                return axis, stride // unit
        raise _mixing(node)


def find_rows(loop: Program, batch: Batch | None) -> Program:
    """The loop with its `batch_shape`, its ports' `row_strides`, and its `row_constants`.

    Raises:
        NotFusableError: If an operation has no rule, or the rows of `batch` mix.
    """
    inlined = expand(loop)
    for node in sorted(inlined.nodes, key=lambda node: node.operation in PARTS_AND_WHOLES):
        if node.operands or node.operation not in ("input", "constant", "array"):
            rule_of(node)
    axes = [_promised_axis(inlined)] if batch else _independent_axes(inlined)

    def strides(ports: Sequence[Port], like: Sequence[Port]) -> list[Port]:
        found = [tuple(axis.strides.get(port.node, 0) for axis in axes) for port in like]
        return [port.replace(row_strides=own) for port, own in zip(ports, found, strict=True)]

    kinds = INPUTS + OUTPUTS
    loop = loop.replace(**{k: strides(getattr(loop, k), getattr(inlined, k)) for k in kinds})
    of_rows = dependents(batch.constants if batch else (), ancestors(loop.ahead.values()))
    by_row = [p for p in loop.constants if any(p.row_strides) or loop.ahead[p.name] in of_rows]
    return loop.replace(
        constants=[port for port in loop.constants if port not in by_row],
        row_constants=by_row,
        batch_shape=tuple(axis.size for axis in axes),
    )


def _promised_axis(program: Program) -> _RowAxis:
    size = program.carries[0].shape[0]
    seeds = {node: node.size // size for node in nodes_of(program.ports(["carries", *OUTPUTS]))}
    axis = _follow(program, size, seeds)
    if size > 1 and not all(port.node in axis.strides for port in program.streams):
        raise NotFusableError("mixes rows in what it makes of its inputs")
    return axis


def _independent_axes(program: Program) -> list[_RowAxis]:
    """Every axis of a carry that holds rows. But a step in which nothing mixes keeps its last one.

    Its threads are better spread over neighbouring entries. So are those of a step without products
    whose last axis shares an input, which would otherwise be copied for each of its rows.
    """
    found: list[_RowAxis] = []
    for node in nodes_of(program.carries):
        for size, stride in zip(node.shape, row_major(node.shape), strict=True):
            if size > 1 and all(axis.strides.get(node) != stride for axis in found):
                try:
                    found.append(_follow(program, size, {node: stride}))
                except NotFusableError:
                    continue
    if len(found) < 2:
        return found
    kinds = set(map(kind_of, program.nodes))
    shares_a_stream = any(
        node in found[0].strides and node not in found[-1].strides
        for node in nodes_of(program.streams)
    )
    mixes = "product" in kinds or (not shares_a_stream and kinds & {"reduction", "indexing"})
    return found if mixes else found[:-1]


def unbatch(program: Program) -> Program:
    """The program of one row.

    A cotangent that is summed over the rows becomes the row's own term. The host adds those up.

    Raises:
        NotFusableError: If rows mix. A custom derivative may mix them where the value doesn't.
    """
    ports, axes = program.ports(INPUTS + OUTPUTS), []
    for index, size in enumerate(program.batch_shape):
        strides = {port.node: port.row_strides[index] for port in ports if port.row_strides}
        axis = _follow(program, size, {node: x for node, x in strides.items() if x})
        if size > 1 and any(axis.strides.get(node, 0) != x for node, x in strides.items()):
            raise NotFusableError("has a derivative that mixes rows")
        axes += [axis] * (size > 1)

    def of_one_row(node: Node, operands: Sequence[Node] = ()) -> Node:
        shape = list(node.shape)
        for axis in (axis for axis in axes if node in axis.strides):
            shape[axis.axis_in(node)[0]] //= axis.size
        return make_node(node.operation, node.dtype, tuple(shape), operands, node.parameter)

    program = program.with_outputs(rewrite(program.outputs, of_one_row))
    program = program.map_ports(lambda port: port.with_nodes([of_one_row(port.node)]), INPUTS)
    return program.map_ports(lambda port: port.replace(shape=port.node.shape, row_strides=()))


def _follow(program: Program, size: int, seeds: Mapping[Node, int]) -> _RowAxis:
    """The axis of rows that has these strides in some arrays.

    Raises:
        NotFusableError: If there is none.
    """
    strides, sums = dict(seeds), set[Node]()
    axis, readers = _RowAxis(size, strides), users(program.nodes)
    carried = list(zip(nodes_of(program.carries), nodes_of(program.next_carries), strict=True))

    def neighbours(node: Node) -> Iterator[tuple[Node, int, Node]]:
        """The arrays that must have the rows too, their strides, and the operation between."""
        for pair in carried:
            if node in pair:
                yield from ((other, strides[node], pair[1]) for other in pair)
        if node.operands:
            yield from ((*each, node) for each in _in_operands(node, axis))
        for reader in readers.get(node, ()):
            if stride := _in_result(reader, node, axis):
                yield reader, stride, reader
            elif reader.size:
                sums.add(reader)

    pending = list(seeds) if size > 1 else []
    while pending:
        for other, stride, operation in neighbours(pending.pop()):
            if not other.size:  # an empty array has no strides
                continue
            if other.operation == "array" and _differs(other):
                raise _mixing(operation)
            if other not in strides:
                pending.append(other)
            if strides.setdefault(other, stride) != stride:
                raise _mixing(operation)
    if size > 1:
        _check_sums(program, axis, sums)
    return axis


def _differs(array: Node) -> bool:
    """Whether a constant that is left in the loop, such as an `arange`, has unequal entries."""
    value = array.parameter.value
    return isinstance(value, jax.core.Tracer) or len(np.unique(value)) > 1


def _in_operands(node: Node, rows: _RowAxis) -> Iterator[tuple[Node, int]]:
    """The operands that have the rows that their result has, each with its stride."""
    if (parallel_axes := rule_of(node).parallel_axes) is None:
        yield node.operands[0], rows.strides[node]
        return
    axis, within = rows.axis_in(node)
    if axis not in (parallel := parallel_axes(node)):
        raise _mixing(node)
    for operand, own in zip(node.operands, parallel[axis], strict=True):
        if own is not None:
            yield operand, within * math.prod(operand.shape[own + 1 :])


def _in_result(node: Node, operand: Node, rows: _RowAxis) -> int | None:
    """The stride in a node of the rows that an operand has, or None if it sums over them."""
    if (parallel_axes := rule_of(node).parallel_axes) is None:
        return rows.strides[operand]
    own, within = rows.axis_in(operand)
    for axis, axes in parallel_axes(node).items():
        if (operand, own) in zip(node.operands, axes, strict=True):
            return within * math.prod(node.shape[axis + 1 :])
    if node.operation != "reduce_sum":
        raise _mixing(node)
    return None


def _check_sums(program: Program, rows: _RowAxis, sums: set[Node]) -> None:
    """A sum over the rows can be left to the host only if all that follows it is linear.

    It must also end in a cotangent. The cotangent of an array that the rows share is such a sum.
    """
    shared = [port.node for port in program.ports(INPUTS) if port.primal]
    sums = sums | {node for node in shared if node not in rows.strides}
    summed = dependents(sums, program.nodes)
    values = {port.node for port in program.ports(OUTPUTS) if not port.primal}
    for node in program.nodes:
        is_term = node in sums or is_linear(node, summed)
        if node in summed and (node in rows.strides or node in values or not is_term):
            raise _mixing(next(each for each in ancestors([node]) if each in sums))


def _mixing(node: Node) -> NotFusableError:
    if node.operation == "matmul" and len(node.operands[1].shape) == 3:
        return NotFusableError("uses `dot_general` with a matrix that differs from row to row")
    return NotFusableError(f"mixes rows, or tells them apart, in {describe(node)}")
