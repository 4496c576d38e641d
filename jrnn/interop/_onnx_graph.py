"""Finds nodes in an ONNX model, and the values and shapes that are known before it runs."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jrnn import _checks

# Operators that read only the shape of their input.
_MEASURING = ("Shape", "Size")
_RANDOM = ("Bernoulli", "Multinomial", "Random")


def load(model: Any) -> Any:
    """A `ModelProto` from itself, its bytes or its path, with any local functions inlined."""
    import onnx
    import onnx.inliner
    from google.protobuf.message import DecodeError

    try:
        if isinstance(model, str | os.PathLike):
            model = onnx.load(model)
        elif isinstance(model, bytes):
            model = onnx.load_from_string(model)
    except DecodeError:
        raise ValueError(f"model is not an ONNX file: {_checks.describe(model)}.") from None
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"model must be an onnx.ModelProto, its bytes or a path, but is {type(model).__name__}."
        )
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def operator(node: Any) -> str:
    """A node's operator, after its domain if that isn't the standard one."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def attributes(node: Any) -> dict[str, Any]:
    """A node's attributes, by name."""
    from onnx import helper

    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def subgraphs(node: Any) -> list[Any]:
    """The branches of an `If`, or the body of a `Loop` or a `Scan`."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


class Scope:
    """The values that one graph can see: its own, and those of the graphs around it.

    Attributes:
        stored: The initializers, by name.
        producers: The node that makes each value.
        carried: For each input of a loop's body, the value outside that it starts from.
        inputs: The model's inputs, without those that have a stored default.
        constants: The values that follow from stored ones alone.
        data: The values that depend on the inputs' contents, and not just on their shapes.
    """

    def __init__(self, model: Any, outer: "Scope | None" = None, place: tuple[int, int] = (0, 0)):
        """The main graph's scope, or that of the subgraph at `place`, `(node, subgraph)`."""
        self._model, self._outer, self._place = model, outer, place
        self.graph: Any = self._within(outer.graph) if outer else model.graph
        self.stored: dict[str, Any] = dict(outer.stored) if outer else {}
        self.stored |= {tensor.name: tensor for tensor in self.graph.initializer}
        self.producers: dict[str, Any] = dict(outer.producers) if outer else {}
        self.constants: set[str] = {"", *self.stored, *(outer.constants if outer else ())}

        names = [each.name for each in self.graph.input]
        self.inputs: set[str] = outer.inputs if outer else set(names) - set(self.stored)
        self.data: set[str] = set(outer.data if outer else self.inputs)
        self.carried: dict[str, str] = dict(outer.carried) if outer else {}
        if outer:
            self.carried |= zip(names, outer.graph.node[place[0]].input, strict=False)
            self.data |= {name for name in names if self.carried.get(name) in self.data}

        for node in self.graph.node:  # ONNX keeps nodes in topological order
            self.producers |= dict.fromkeys(node.output, node)
            if self.constants.issuperset(node.input) and self._is_repeatable(node):
                self.constants.update(node.output)
            elif not self.data.isdisjoint(_contents_read(node)):
                self.data.update(filter(None, node.output))

    def find(self, wanted: Callable[[Any], bool]) -> Iterator[tuple[Any, "Scope"]]:
        """The nodes that are wanted, with their scopes, also inside `If`, `Loop` and `Scan`."""
        for node in self.graph.node:
            if wanted(node):
                yield node, self
            for scope in self.inner_scopes(node):
                yield from scope.find(wanted)

    def inner_scopes(self, node: Any) -> list["Scope"]:
        """The scopes of a node's subgraphs. The node is in this graph or in one around it."""
        if not subgraphs(node):
            return []
        if node not in self.graph.node and self._outer:
            return self._outer.inner_scopes(node)
        index = list(self.graph.node).index(node)
        return [Scope(self._model, self, (index, each)) for each in range(len(subgraphs(node)))]

    def constant(self, name: str) -> np.ndarray | None:
        """The value of `name`, or None if it isn't fixed by what the model stores.

        Exporters often leave the slicing and joining of weights in the graph, so that is run here.
        """
        from onnx import numpy_helper, reference

        if not name or name not in self.constants:
            return None
        if name in self.stored:
            return numpy_helper.to_array(self.stored[name])
        node = self.producers[name]
        opsets = {opset.domain: opset.version for opset in self._model.opset_import}
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            opsets[""] = max(opsets.get("", 0), 19)  # the evaluator has no older form of these
        feeds = {each: self.constant(each) for each in node.input if each}
        return reference.ReferenceEvaluator(node, opsets=opsets).run([name], feeds)[0]

    def shape(self, name: str) -> list[int | str] | None:
        """The size of each axis, or a name for one that the model leaves open. None if unknown."""
        graph = self._graph_with_shapes
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.name == name and value.type.tensor_type.HasField("shape"):
                return [
                    size.dim_value if size.dim_value > 0 else size.dim_param or f"{name}[{axis}]"
                    for axis, size in enumerate(value.type.tensor_type.shape.dim)
                ]
        return self._outer.shape(name) if self._outer else None

    @functools.cached_property
    def _graph_with_shapes(self) -> Any:
        from onnx import shape_inference

        if self._outer:
            return self._within(self._outer._graph_with_shapes)
        return shape_inference.infer_shapes(self._model, data_prop=True).graph

    def _within(self, outer_graph: Any) -> Any:
        node, subgraph = self._place
        return subgraphs(outer_graph.node[node])[subgraph]

    def _is_repeatable(self, node: Any) -> bool:
        """Whether a node is a standard one that always makes the same of the same inputs."""
        if node.op_type == "Dropout" and len(node.input) == 3:
            return not self.constant(node.input[2])  # its training_mode
        is_standard = operator(node) == node.op_type
        return is_standard and not subgraphs(node) and not node.op_type.startswith(_RANDOM)


def _contents_read(node: Any) -> Iterator[str]:
    """The values whose contents a node reads, directly or from inside its subgraphs."""
    if node.op_type not in _MEASURING:
        yield from node.input[:1] if node.op_type == "CastLike" else node.input
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from _contents_read(inner)
