"""What `rules.py` lowers each primitive to.

Each function takes a node of one row, and its operands as flat arrays. It reads the shapes from the
node and from the node's own operands, since an equation's parameters still count all the rows.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.recurrence.ir import nodes
from pallas_kernels.recurrence.ir.index_maps import row_major, run, strided
from pallas_kernels.recurrence.ir.nodes import Node, constant, make_node, place, view
from pallas_kernels.recurrence.ir.operations import (
    BOOL,
    COMPARISONS,
    FLOAT,
    HALVES,
    INTEGER,
    NotFusableError,
    register_type,
)

# The most entries that a thread reduces in turn, and the most reductions of a row at once.
FEW = 16
_TAKE_BOOLS = {"and", "or", "xor", "not", "select_n"}
_PAIRWISE = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min"}


# Elementwise operations


def elementwise(node: Node, operands: list[Node]) -> Node:
    name = "add" if node.operation == "add_any" else node.operation
    dtype, options = register_type(node.dtype), node.parameter.equation.params
    parameter = options.get("y", options.get("rounding_method"))
    pairs = zip(operands, node.operands, strict=True)
    operands = [_broadcast(x, like.shape, range(len(like.shape)), node.shape) for x, like in pairs]
    if name in ("pow", "mul"):  # their operands may have other types than their results
        operands = [cast(operand, dtype) for operand in operands]
    for operand in operands:
        register_type(operand.dtype)
    if name not in _TAKE_BOOLS and operands[0].dtype == BOOL:
        integers = [cast(operand, INTEGER) for operand in operands]
        return cast(
            nodes.elementwise(name, BOOL if name in COMPARISONS else INTEGER, integers), BOOL
        )
    return nodes.elementwise(name, dtype, operands, parameter)


def convert(node: Node, operands: list[Node]) -> Node:
    return cast(operands[0], node.dtype)


def bitcast(node: Node, operands: list[Node]) -> Node:
    if {node.dtype, node.operands[0].dtype} - {FLOAT, INTEGER}:
        raise NotFusableError("reads the bits of a number that doesn't have 32")
    return nodes.elementwise(node.operation, node.dtype, operands)


def cast(node: Node, dtype: Any) -> Node:
    """A cast. One to 16 bits rounds, and arithmetic on its result is float32 all the same."""
    if node.operation == "constant":  # a literal may have 64 bits
        with np.errstate(all="ignore"):
            value = node.parameter.astype(dtype)
        if jnp.issubdtype(dtype, jnp.floating) or value == node.parameter:
            return constant(value, FLOAT if dtype in HALVES else dtype)
    register_type(node.dtype)
    if dtype not in HALVES or (node.operation, node.parameter) == ("round_to", dtype):
        return nodes.convert(node, register_type(dtype))
    return nodes.elementwise("round_to", FLOAT, [nodes.convert(node, FLOAT)], dtype)


# Moves


def identity(node: Node, operands: list[Node]) -> Node:
    return operands[node.parameter.index]


def broadcast(node: Node, operands: list[Node]) -> Node:
    axes = node.parameter["broadcast_dimensions"]
    return _broadcast(operands[0], node.operands[0].shape, axes, node.shape)


def _broadcast(x: Node, shape: Sequence[int], axes: Sequence[int], result: Sequence[int]) -> Node:
    kept = {
        axis: n for axis, size, n in zip(axes, shape, row_major(shape), strict=True) if size > 1
    }
    return view(x, strided(0, result, [kept.get(axis, 0) for axis in range(len(result))]))


def transpose(node: Node, operands: list[Node]) -> Node:
    strides = [_strides(node)[axis] for axis in node.parameter["permutation"]]
    return view(operands[0], strided(0, node.shape, strides))


def reverse(node: Node, operands: list[Node]) -> Node:
    axes, strides = node.parameter["dimensions"], _strides(node)
    last = sum((node.shape[axis] - 1) * strides[axis] for axis in axes)
    backwards = [-stride if axis in axes else stride for axis, stride in enumerate(strides)]
    return view(operands[0], strided(last, node.shape, backwards))


def tile(node: Node, operands: list[Node]) -> Node:
    sizes, strides = [], []
    for new, old, stride in zip(node.shape, node.operands[0].shape, _strides(node), strict=True):
        sizes += [new // old, old]
        strides += [0, stride]
    return view(operands[0], strided(0, sizes, strides))


def slice_(node: Node, operands: list[Node]) -> Node:
    steps = node.parameter["strides"] or [1] * len(node.shape)
    offset = np.dot(node.parameter["start_indices"], _strides(node))
    return view(operands[0], strided(offset, node.shape, np.multiply(steps, _strides(node))))


def split(node: Node, operands: list[Node]) -> Node:
    start = sum(node.parameter["sizes"][: node.parameter.index])
    offset = start * _strides(node)[node.parameter["axis"]]
    return view(operands[0], strided(offset, node.shape, _strides(node)))


def unstack(node: Node, operands: list[Node]) -> Node:
    strides = _strides(node)
    offset = node.parameter.index * strides.pop(node.parameter["axis"])
    return view(operands[0], strided(offset, node.shape, strides))


def concatenate(node: Node, operands: list[Node]) -> Node:
    is_stack, strides = node.operation == "stack", row_major(node.shape)
    axis, start, parts = node.parameter["axis" if is_stack else "dimension"], 0, []
    for operand, like in zip(operands, node.operands, strict=True):
        shape = (*like.shape[:axis], 1, *like.shape[axis:]) if is_stack else like.shape
        if like.size:
            parts.append((strided(start * strides[axis], shape, strides), operand))
        start += shape[axis]
    return place(node.size, parts)


def pad(node: Node, operands: list[Node]) -> Node:
    """Negative padding crops, so only some of the operand may be placed."""
    fill = view(operands[1], strided(0, [node.size], [0]))
    firsts, starts, counts, steps = [], [], [], []
    config = node.parameter["padding_config"]
    for (low, _, between), old, new in zip(config, node.operands[0].shape, node.shape, strict=True):
        step = between + 1
        first, end = max(0, -(low // step)), min(old, -((low - new) // step))
        firsts.append(first)
        starts.append(low + first * step)
        counts.append(max(0, end - first))
        steps.append(step)
    if 0 in counts:
        return fill
    kept = view(operands[0], strided(np.dot(firsts, _strides(node)), counts, _strides(node)))
    strides = row_major(node.shape)
    region = strided(np.dot(starts, strides), counts, np.multiply(steps, strides))
    return place(node.size, [(region, kept), (None, fill)])


def _strides(node: Node) -> list[int]:
    """Those of its first operand."""
    return row_major(node.operands[0].shape)


# Reductions and products


def reduce(node: Node, operands: list[Node]) -> Node:
    """Short reductions are elementwise, over slices. Each long one takes the threads of a row."""
    [operand], shape, axes = operands, node.operands[0].shape, node.parameter["axes"]
    if register_type(node.dtype) == BOOL:
        raise NotFusableError(f"takes `{node.operation}` of booleans")
    others = [axis for axis in range(len(shape)) if axis not in axes]
    terms, groups = (
        strided(0, [shape[axis] for axis in own], [_strides(node)[axis] for axis in own])
        for own in (axes, others)
    )
    if terms.size == 1 or (groups.size > 1 and terms.size <= FEW):
        parts = [view(operand, groups._replace(offset=int(x))) for x in terms.positions()]
        return functools.reduce(functools.partial(nodes.apply, _PAIRWISE[node.operation]), parts)
    if groups.size > FEW:
        raise NotFusableError(f"takes `{node.operation}` over {groups.size} parts of a row")
    parts = [view(operand, terms._replace(offset=int(x))) for x in groups.positions()]
    totals = [nodes.reduce(node.operation, [part], [terms.size]) for part in parts]
    return place(groups.size, [(run(index, 1), total) for index, total in enumerate(totals)])


def matmul(node: Node, operands: list[Node]) -> Node:
    register_type(node.parameter.dtype)
    return make_node("matmul", FLOAT, (math.prod(node.shape),), operands, node.parameter)
