"""Lowers one row's program to flat arrays, by the rules of `rules.py`."""

import numpy as np

from pallas_kernels.recurrence.frontend.lowerings import cast
from pallas_kernels.recurrence.frontend.rules import rule_of
from pallas_kernels.recurrence.ir.graph import rewrite
from pallas_kernels.recurrence.ir.nodes import Node, constant, make_input, make_node
from pallas_kernels.recurrence.ir.operations import (
    FLOAT,
    HALVES,
    NotFusableError,
    register_type,
    storage_type,
)
from pallas_kernels.recurrence.ir.program import INPUTS, Port, Program


def lower(program: Program) -> Program:
    """The program with float32 for 16-bit floats, and with each rounding as an operation.

    Raises:
        NotFusableError: If it has a type or a size that the kernels lack.
    """
    inputs = {
        port.node: make_input(port.name, port.node.size, register_type(port.dtype))
        for port in program.ports(INPUTS)
    }
    for port in program.matrices:
        inputs[port.node] = make_node("input", FLOAT, port.shape, parameter=port.name)

    def rounded(port: Port) -> Port:
        return port if port.primal else port.with_nodes([cast(port.node, port.dtype)])

    program = program.with_outputs(rewrite(program.outputs, _lower_node, inputs))
    program = program.map_ports(lambda port: port.with_nodes([inputs[port.node]]), INPUTS)
    program = program.map_ports(rounded, ["next_carries"])
    return program.map_ports(lambda port: port.replace(dtype=storage_type(port.dtype)))


def _lower_node(node: Node, operands: list[Node]) -> Node:
    if node.operation == "constant":
        return constant(node.parameter) if node.dtype in HALVES else node
    if node.operation == "array":
        return _lower_node(_as_number(node), [])
    if not node.size:  # as a part of a concatenation, it is left out
        return constant(0, register_type(node.dtype))
    return rule_of(node).lower(node, operands)


def _as_number(array: Node) -> Node:
    """Only a custom derivative's own arrays are left in the loop. The others were hoisted."""
    try:
        entries = np.asarray(array.parameter.value, array.dtype).ravel()
    except TypeError:
        raise NotFusableError("closes over a traced array; make it a parameter") from None
    if entries.tobytes() != entries[:1].tobytes() * entries.size:
        raise NotFusableError("has a custom derivative that closes over an array")
    return constant(entries[0], array.dtype)
