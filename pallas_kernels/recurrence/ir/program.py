"""A loop over time: the arrays that it reads and writes, and the graph of one step between them."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from pallas_kernels.recurrence.ir.graph import ancestors
from pallas_kernels.recurrence.ir.index_maps import IndexMap
from pallas_kernels.recurrence.ir.nodes import Node

INPUTS = ("matrices", "constants", "row_constants", "streams", "carries")
OUTPUTS = ("next_carries", "results", "totals")


@dataclasses.dataclass(frozen=True)
class Port:
    """An array that a program reads or writes.

    Until the program is sliced, it has one node. Then it has one for each slice, and lies in global
    memory with these slices on its last axis, for each head in turn.

    Attributes:
        dtype: The array's own type, which may be narrower than its nodes'.
        shape: The array's shape at one step. Once the program is unbatched, that in one row.
        row_strides: For each axis of rows, its stride in the array, or 0 if the array lacks it.
        widths, maps: For each slice, its width, and which entries of the row's array it has.
        primal: If the array is a cotangent, the name of what it is the cotangent of.
        sums: The shapes and the axes of the sums that are still to be taken to get that cotangent.
        matrix: If it is a matmul's operand or result, or the cotangent of that, the matrix's name.
        heads_first: Whether it lies as `[heads, B, ...]` instead.
    """

    name: str
    dtype: Any
    nodes: tuple[Node, ...]
    shape: tuple[int, ...] = ()
    row_strides: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    maps: tuple[IndexMap, ...] = ()
    primal: str | None = None
    sums: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = ()
    matrix: str | None = None
    heads_first: bool = False

    @classmethod
    def of(cls, name: str, node: Node, **fields: Any) -> Self:
        return cls(name, node.dtype, (node,), node.shape, **fields)

    @property
    def node(self) -> Node:
        [node] = self.nodes
        return node

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def with_nodes(self, nodes: Iterable[Node]) -> Self:
        return self.replace(nodes=tuple(nodes))


def nodes_of(ports: Iterable[Port]) -> list[Node]:
    return [node for port in ports for node in port.nodes]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    """What every phase takes and returns.

    Attributes:
        matrices: The weights of the matmuls.
        constants: The other arrays that are the same at every step.
        row_constants: Those that are, but differ from row to row.
        streams: What is read a step at a time.
        carries: What a step starts from. One that is given no array starts from zeros.
        next_carries: What it leaves for the next step, and the last for the caller.
        results: What is written a step at a time.
        totals: What is summed over the steps, and over some rows. The caller sums over the rest.
        ahead: For each input by name, the node that computes it from the caller's arguments.
        behind: Gradients that the host computes for all steps at once and sums, from some results.
            Each is a flat node, whose inputs have the names of ports.
        batch_shape: The sizes of the axes of rows.
        heads: Into how many independent recurrences, each with its own weights, a row falls apart.
        by_thread: Whether each node is one number, and one thread is to run a whole row.
    """

    matrices: Sequence[Port] = ()
    constants: Sequence[Port] = ()
    row_constants: Sequence[Port] = ()
    streams: Sequence[Port] = ()
    carries: Sequence[Port] = ()
    next_carries: Sequence[Port] = ()
    results: Sequence[Port] = ()
    totals: Sequence[Port] = ()
    ahead: Mapping[str, Node] = dataclasses.field(default_factory=dict)
    behind: Sequence[Port] = ()
    batch_shape: tuple[int, ...] = ()
    heads: int = 1
    by_thread: bool = False

    def ports(self, kinds: Iterable[str]) -> list[Port]:
        return [port for kind in kinds for port in getattr(self, kind)]

    @cached_property
    def outputs(self) -> list[Node]:
        return nodes_of(self.ports(OUTPUTS))

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors(self.outputs)

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def map_ports(
        self, function: Callable[[Port], Port], kinds: Iterable[str] = INPUTS + OUTPUTS
    ) -> Self:
        return self.replace(**{kind: list(map(function, getattr(self, kind))) for kind in kinds})

    def with_outputs(self, outputs: Iterable[Node]) -> Self:
        """The program with other nodes in place of its `outputs`."""
        new = iter(outputs)
        return self.map_ports(lambda port: port.with_nodes(next(new) for _ in port.nodes), OUTPUTS)


# The names of the ports that phases add


def cotangent_name(name: str) -> str:
    return f"d {name}"


def operand_name(matrix: str) -> str:
    """Of what is multiplied by a matrix. The matrix's gradient needs it."""
    return f"operand of {matrix}"


def product_name(matrix: str) -> str:
    """Of the result of that."""
    return f"product of {matrix}"


def fresh_name(carry: str) -> str:
    """Of what a reset replaces a carry with."""
    return f"fresh {carry}"


def factor_name(index: int) -> str:
    """Of what a backward kernel writes for the sake of what is `behind` the loop."""
    return f"factor {index}"


def is_factor(name: str | None) -> bool:
    return (name or "").startswith("factor ")
