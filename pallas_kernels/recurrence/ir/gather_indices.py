"""The constant that tells a gather which entries to read."""

import dataclasses

import numpy as np

from pallas_kernels.recurrence.ir.graph import ancestors
from pallas_kernels.recurrence.ir.index_maps import IndexMap
from pallas_kernels.recurrence.ir.nodes import Node


@dataclasses.dataclass(frozen=True)
class GatherIndices:
    """A constant that the host makes: where a gather finds each of some entries of a move.

    Attributes:
        sources: The arrays that are moved, with the entries of each of their slices. An index
            counts through all these slices.
    """

    move: Node
    entries: IndexMap
    sources: tuple[tuple[Node, tuple[IndexMap, ...]], ...]

    def make(self) -> np.ndarray:
        indices, count = {}, 0
        for source, maps in self.sources:
            indices[source] = np.empty(source.size, np.int32)
            for each in maps:
                indices[source][each.positions()] = count + np.arange(each.size)
                count += each.size
        for node in ancestors([self.move], indices):
            first, *_ = operands = [indices[operand] for operand in node.operands]
            if node.operation == "view":
                indices[node] = first[node.parameter.positions()]
                continue
            indices[node] = np.empty(node.size, np.int32)
            for region, operand in reversed(list(zip(node.parameter, operands, strict=True))):
                indices[node][... if region is None else region.positions()] = operand
        return indices[self.move][self.entries.positions()]
