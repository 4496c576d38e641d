"""Leaves to the host the sums that only a gradient needs.

The gradient of a scalar parameter is a sum over the units. In the loop, that would make a row's
threads meet at every step. So the loop gives the terms instead.
"""

from collections.abc import Iterator, Sequence

from pallas_kernels.recurrence.ir.graph import dependents
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.program import Port, Program

_KEEP_ORDER = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "reduce_sum"}
_DEEPEST = 64  # nodes between a gradient and its sums


def sink_sums(program: Program) -> Program:
    """The program with a port for the terms of each such sum. `Port.sums` says what is left."""
    sums = [node for node in program.nodes if _is_sum(node)]
    passing = [node for node in program.nodes if _keeps_order(node) or node.operation == "add_any"]
    after_sums = dependents(sums, passing)

    def terms(port: Port, depth: int) -> Iterator[Port]:
        node = port.node
        if node not in after_sums or depth > _DEEPEST:
            yield port
            return
        for operand in node.operands:
            left = ((operand.shape, tuple(node.parameter["axes"])),) if _is_sum(node) else ()
            term = port.replace(nodes=(operand,), shape=operand.shape, sums=left + port.sums)
            yield from terms(term.replace(dtype=operand.dtype), depth + 1)

    def sunk(ports: Sequence[Port]) -> list[Port]:
        return [
            term.replace(name=term.name + "'" * index)
            for port in ports
            for index, term in enumerate(
                terms(port, 0) if port.primal and not port.matrix else [port]
            )
        ]

    return program.replace(results=sunk(program.results), totals=sunk(program.totals))


def _is_sum(node: Node) -> bool:
    return node.operation == "reduce_sum" and node.size < node.operands[0].size


def _keeps_order(node: Node) -> bool:
    return node.operation in _KEEP_ORDER and node.size == node.operands[0].size
