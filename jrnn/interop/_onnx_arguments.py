"""Shows that a node's initial state and lengths can be left to the caller of `jrnn.run`.

A layer holds neither, so one that is part of the model would be lost. Each function here follows
a value back through the graph, and says yes only if it understands every node on the way.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from jrnn.interop._onnx_graph import Scope, attributes, operator

# Operators whose result holds only values of their first input.
_MOVING = {
    *("Cast", "CastLike", "Identity", "QuantizeLinear", "DequantizeLinear"),
    *("Expand", "Flatten", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    *("Gather", "GatherElements", "GatherND", "Slice", "Split", "SplitToSequence", "SequenceAt"),
}
# Operators whose result holds only values of all their inputs.
_JOINING = {"Concat", "ConcatFromSequence", "SequenceConstruct"}
_ZERO_IF_ALL_ARE = {"Add", "Sub", "Sum"}
_ZERO_IF_ONE_IS = {"MatMul", "Mul"}
_ZERO_IF_FIRST_IS = {"Div", "Neg", "ReduceMean", "ReduceSum", "Relu", "Tanh"}


def is_callers_state(scope: Scope, name: str, recurrent: Collection[str]) -> bool:
    """Whether a state is made of zeros, the model's inputs and results of `recurrent` operators.

    The last is how a decoder starts from its encoder's final state.
    """
    node = scope.producers.get(name)
    if name in scope.inputs or (node and operator(node) in recurrent):
        return True
    if name not in scope.constants and (sources := _sources(scope, name)):
        return all(is_callers_state(*source, recurrent) for source in sources)
    return _is_zero(scope, name)


def are_callers_lengths(scope: Scope, name: str, x: str, time_axis: int) -> bool:
    """Whether lengths are computed from the inputs' contents, or are all the whole length of x."""
    if name in scope.data:  # what it only rearranges may still be stored
        return all(are_callers_lengths(*source, x, time_axis) for source in _sources(scope, name))
    sizes = _sizes(scope, name, x)
    return sizes is not None and set(sizes) <= {_axes(scope, x, x)[time_axis]}


def _sources(scope: Scope, name: str) -> list[tuple[Scope, str]]:
    """The values that `name` only rearranges or chooses among. Empty if it is anything else."""
    if name in scope.carried:
        return [(scope, scope.carried[name])]
    node = scope.producers.get(name)
    kind = operator(node) if node else None
    if node is None or kind not in (*_MOVING, *_JOINING, "Where", "If"):
        return []
    if kind == "If":
        index = list(node.output).index(name)
        return [(branch, branch.graph.output[index].name) for branch in scope.inner_scopes(node)]
    names = node.input[:1] if kind in _MOVING else node.input[1:] if kind == "Where" else node.input
    return [(scope, each) for each in names]


def _is_zero(scope: Scope, name: str) -> bool:
    if (value := scope.constant(name)) is not None:
        return not np.any(value)
    if sources := _sources(scope, name):
        return all(_is_zero(*source) for source in sources)
    if (node := scope.producers.get(name)) is None:
        return False
    kind, operands = operator(node), (_is_zero(scope, each) for each in node.input)
    if kind == "ConstantOfShape":
        return _fill(node) == 0
    if kind in _ZERO_IF_FIRST_IS:
        return next(operands)
    return any(operands) if kind in _ZERO_IF_ONE_IS else kind in _ZERO_IF_ALL_ARE and all(operands)


def _sizes(scope: Scope, name: str, x: str) -> list[Any] | None:
    """The numbers and the names of axes that a value's entries are among, or None if unknown."""
    if (value := scope.constant(name)) is not None:
        return value.ravel().tolist()
    if (axes := _measured_axes(scope, name, x)) is not None:
        return axes
    node = scope.producers.get(name)
    if node and operator(node) == "ConstantOfShape":
        return [_fill(node)]
    sizes = []
    for source in _sources(scope, name):
        if (part := _sizes(*source, x)) is None:
            return None
        sizes += part
    return sizes or None


def _measured_axes(scope: Scope, name: str, x: str) -> list[Any] | None:
    """The axes, in order, whose sizes a value holds, if it is a `Shape` or a part of one."""
    if (node := scope.producers.get(name)) is None:
        return None
    kind, options = operator(node), attributes(node)
    if kind == "Shape":
        return _axes(scope, node.input[0], x)[options.get("start") : options.get("end")] or None
    if kind not in ("Cast", "Gather", "Slice"):
        return None
    axes = _measured_axes(scope, node.input[0], x)
    operands: list[Any] = [scope.constant(each) for each in node.input[1:] if each]
    if axes is None or any(operand is None for operand in operands):
        return None
    if kind == "Gather":
        return [axes[index] for index in operands[0].ravel()]
    if kind == "Slice":  # its bounds were attributes before opset 10
        [start], [end], *others = operands or (options["starts"], options["ends"])
        return axes[start:end] if len(others) < 2 or others[1] == 1 else None
    return axes


def _axes(scope: Scope, name: str, x: str) -> list[Any]:
    """The shape of a value. That of the node's input x has three axes, even if none is known."""
    return scope.shape(name) or ([f"{x}[{axis}]" for axis in range(3)] if name == x else [])


def _fill(node: Any) -> float:
    """The value that a `ConstantOfShape` repeats."""
    from onnx import numpy_helper

    options = attributes(node)
    return numpy_helper.to_array(options["value"]).item() if "value" in options else 0
