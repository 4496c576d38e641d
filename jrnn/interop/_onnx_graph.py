"""Finds nodes in an ONNX model, and the values of those of their inputs that are constant."""

import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from jrnn import _checks

# Operators whose result holds only values of their first input, whatever shape they are given.
_REARRANGING = ("Expand", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")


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


class Scope:
    """The values that one graph can see: its own, and those of the graphs around it."""

    def __init__(self, graph: Any, opsets: dict[str, int], outer: "Scope | None" = None) -> None:
        self.graph, self.opsets = graph, opsets
        self.stored: dict[str, Any] = dict(outer.stored) if outer else {}
        self.stored |= {tensor.name: tensor for tensor in graph.initializer}
        self.producers: dict[str, Any] = dict(outer.producers) if outer else {}
        self.constants: set[str] = {"", *self.stored, *(outer.constants if outer else ())}
        for node in graph.node:  # ONNX keeps nodes in topological order
            self.producers |= dict.fromkeys(node.output, node)
            if self.constants.issuperset(node.input) and not _subgraphs(node):
                self.constants.update(node.output)

    def find(self, op_types: Collection[str]) -> Iterator[tuple[Any, "Scope"]]:
        """The nodes of these standard operators, also inside `If`, `Loop` and `Scan`."""
        for node in self.graph.node:
            if node.op_type in op_types and node.domain in ("", "ai.onnx"):
                yield node, self
            for graph in _subgraphs(node):
                yield from Scope(graph, self.opsets, self).find(op_types)

    def constant(self, name: str) -> np.ndarray | None:
        """The value of `name`, or None if it depends on the model's inputs.

        Exporters often leave the slicing and joining of weights in the graph, so that is run here.
        """
        from onnx import numpy_helper, reference

        if not name or name not in self.constants:
            return None
        if name in self.stored:
            return numpy_helper.to_array(self.stored[name])
        node = self.producers[name]
        feeds = {each: self.constant(each) for each in node.input if each}
        return reference.ReferenceEvaluator(node, opsets=self.opsets).run([name], feeds)[0]

    def constant_source(self, name: str) -> np.ndarray | None:
        """Like `constant`, but also sees a constant that is broadcast to the inputs' batch size."""
        while name not in self.constants and name in self.producers:
            node = self.producers[name]
            if node.op_type not in _REARRANGING:
                break
            name = node.input[0]
        return self.constant(name)


def _subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]
