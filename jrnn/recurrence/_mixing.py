"""Whether a step may be given a part of the batch at a time, as `on_each_device` gives it.

The step is traced for its batch and for twice as many rows. An array's rows lie along the axis that
grows, and each operation must be one that is known to keep them apart.
"""

import functools
import math
from typing import Any

import jax
import numpy as np

from jrnn.cells._cell import Cell
from jrnn.cells._key import LayerKey, cache_like_jit
from jrnn.cells._layer import Params
from jrnn.cells._precision import is_float
from jrnn.cells._step import take_step
from jrnn.recurrence._rows import RowInputs, Step, trace
from pallas_kernels.recurrence.frontend.expand import PARTS_AND_WHOLES, expand
from pallas_kernels.recurrence.frontend.rules import RULES, kind_of
from pallas_kernels.recurrence.ir.nodes import Node


@cache_like_jit(0, 1, 2)
def can_take_rows(
    key: LayerKey[Cell], dtype: np.dtype, rows: int, params: Params, xs: Any, inputs: RowInputs
) -> bool:
    """Whether a cell's step and its derivative are known to give the same on `rows` at a time."""
    step = functools.partial(_with_tangents, functools.partial(take_step, key.layer, dtype))
    # Given any sharding, JAX would add operations of its own to the step.
    params, inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (params, inputs)
    )

    def nodes(batch: int) -> list[Node]:
        resized: Any = jax.ShapeDtypeStruct((batch, *xs.shape[1:]), xs.dtype)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return expand(trace(step, params, resized, inputs).program).nodes

    try:
        part, whole, doubled = map(nodes, (rows, xs.shape[0], 2 * xs.shape[0]))
    except Exception:  # if the step itself is at fault, running it raises the error again
        return False
    outlines = [[(x.operation, len(x.shape)) for x in each] for each in (whole, doubled)]
    if outlines[0] != outlines[1] or _arithmetic(part) != _arithmetic(whole):
        return False
    row_axes = {
        node: [axis for axis, size in enumerate(node.shape) if size != other.shape[axis]]
        for node, other in zip(whole, doubled, strict=True)
    }
    return all(_keeps_rows_apart(node, row_axes, xs.shape[0]) for node in whole)


def _with_tangents(step: Step, *arguments: Any) -> Any:
    """A step whose output has its own tangent too, since a custom derivative may mix rows."""
    tangents = jax.tree.map(
        lambda x: x if is_float(x) else np.zeros(x.shape, jax.dtypes.float0), arguments
    )
    (state, output), moved = jax.jvp(step, arguments, tangents)
    return state, (output, list(filter(is_float, jax.tree.leaves(moved))))


def _arithmetic(nodes: list[Node]) -> list[Any]:
    """The operations and constants, which differ between batches if the step counts its rows."""

    def describe(node: Node) -> Any:
        if node.operation == "array":
            return LayerKey(node.parameter)  # which compares by content
        return node if node.operation == "constant" else node.operation

    return [describe(node) for node in nodes if kind_of(node) != "move"]


def _keeps_rows_apart(node: Node, row_axes: dict[Node, list[int]], batch: int) -> bool:
    if node.operation == "custom_lin":  # a `custom_vjp`, whose backward pass is out of sight
        return False
    if not any(row_axes[operand] for operand in node.operands):
        return not row_axes[node] or node.operation in ("input", "broadcast_in_dim")
    if len(row_axes[node]) != 1 or node.shape[axis := row_axes[node][0]] % batch:
        return False
    if (rule := RULES.get(node.operation)) and rule.parallel_axes:
        own_axes = rule.parallel_axes(node).get(axis, [None] * len(node.operands))
        return all(
            row_axes[x] in ([], [own]) for x, own in zip(node.operands, own_axes, strict=True)
        )
    if rule and rule.lower:  # it keeps the order of all entries, as a reshape does
        [operand] = node.operands
        return math.prod(node.shape[:axis]) == math.prod(operand.shape[: row_axes[operand][0]])
    return node.operation in PARTS_AND_WHOLES
