"""Adds a loop's backward pass to its program. `jax.vjp` derives it, custom rules and all.

JAX's own derivative of a scan sums the weights' gradients in the loop, with a thin matmul at each
step. Here the loop only writes each product's operand and the cotangent of its result. The host
multiplies the two for all steps at once.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad

from pallas_kernels.recurrence.frontend.hoist import has_custom_vjp
from pallas_kernels.recurrence.frontend.trace import (
    DEVICE_SUM,
    aval_of,
    call,
    evaluate,
    make_argument,
)
from pallas_kernels.recurrence.ir.graph import ancestors, rewrite
from pallas_kernels.recurrence.ir.nodes import Node, make_node, with_operands
from pallas_kernels.recurrence.ir.operations import FLOAT, Matmul, NotFusableError, is_float
from pallas_kernels.recurrence.ir.program import (
    INPUTS,
    Port,
    Program,
    cotangent_name,
    nodes_of,
    operand_name,
    product_name,
)

# A `matmul` as JAX sees it here: linear in its operand, with a transpose that is a `matmul` too.
_matmul_p = Primitive("matmul")


@_matmul_p.def_abstract_eval
def _matmul_type(operand: Any, matrix: Any, *, matmul: Matmul) -> Any:
    shape = *operand.shape[:-1], matrix.shape[-2 if matmul.transposed else -1]
    return operand.update(shape=shape, weak_type=False)


def _transpose(cotangent: Any, operand: Any, matrix: Any, *, matmul: Matmul) -> list[Any]:
    transposed = Matmul(matmul.dtype, matmul.precision, transposed=True)
    if type(cotangent) is ad.Zero:
        return [None, None]
    return [_matmul_p.bind(cotangent, matrix, matmul=transposed), None]


ad.defjvp(_matmul_p, lambda t, _, matrix, matmul: _matmul_p.bind(t, matrix, matmul=matmul), None)
ad.primitive_transposes[_matmul_p] = _transpose


def differentiate(loop: Program, inputs: Collection[str], results: Collection[str]) -> Program:
    """The loop with its cotangents, which are the ports that have a `primal`.

    Args:
        loop: A program that has been hoisted.
        inputs: The names of the inputs that need a gradient. Every carry of floats gets one.
        results: The names of the results that have a cotangent. No path from the others is taken,
            since zero times an infinite slope would be NaN.
    """
    matrices = {port.node: port.name for port in loop.matrices}
    streams = {port.name: port for port in loop.streams}
    # A zero that is added to a product receives that product's cotangent.
    probes: dict[Node, Port] = {}
    operands: list[Port] = []
    for node in (node for node in loop.nodes if node.operation == "matmul"):
        matrix = matrices[node.operands[1]]
        if matrix in inputs or operand_name(matrix) in inputs:
            probes[node] = Port.of(
                product_name(matrix), make_argument(aval_of(node)), matrix=matrix
            )
        if matrix in inputs and operand_name(matrix) not in streams:
            operands.append(Port.of(operand_name(matrix), node.operands[0], matrix=matrix))

    constants, rows, steps = (
        [port for port in ports if port.name in inputs and not port.matrix]
        for ports in (loop.constants, loop.row_constants, loop.streams)
    )
    carries = [port for port in loop.carries if is_float(port)]
    written = [port for port in loop.next_carries if is_float(port)]
    written += [port for port in loop.results if port.name in results]
    given = [_cotangent(port, make_argument(aval_of(port.node))) for port in written]
    variables = [*carries, *constants, *rows, *steps, *probes.values()]

    values, gradients = _pull_back(loop, probes, operands, variables, written, given)
    # The sum over devices is taken once, after the loop. That is the same if all else is linear.
    sums_over_devices = any(node.operation == DEVICE_SUM for node in ancestors(gradients))
    if sums_over_devices and any(map(has_custom_vjp, loop.nodes)):
        raise NotFusableError("sums over devices, beside a custom rule")
    cotangents = dict(zip(variables, map(_cotangent, variables, gradients), strict=True))
    forward = loop.replace(results=[*loop.results, *operands]).with_outputs(values)
    return forward.replace(
        streams=[*loop.streams, *given[len(carries) :]],
        carries=[*loop.carries, *given[: len(carries)]],
        next_carries=[*forward.next_carries, *map(cotangents.get, carries)],
        results=[*forward.results, *map(cotangents.get, [*steps, *probes.values()])],
        totals=list(map(cotangents.get, constants + rows)),
    )


def _cotangent(primal: Port, node: Node) -> Port:
    return primal.replace(name=cotangent_name(primal.name), nodes=(node,), primal=primal.name)


def _pull_back(
    loop: Program,
    probes: dict[Node, Port],
    operands: Sequence[Port],
    variables: Sequence[Port],
    written: Sequence[Port],
    given: Sequence[Port],
) -> tuple[list[Node], list[Node]]:
    """The loop's outputs and `operands`, and the cotangents of `variables` for those `given`.

    The values are taken anew, since under differentiation a custom rule supplies them too.
    """
    zeros = nodes_of(probes.values())
    inputs, outputs = nodes_of(loop.ports(INPUTS)) + zeros, loop.outputs + nodes_of(operands)

    def step_and_pullback(*arrays: jax.Array) -> Any:
        known = dict(zip(inputs, arrays, strict=False))

        def step(*moved: jax.Array) -> Any:
            now = known | dict(zip(nodes_of(variables), moved, strict=True))

            def multiply(node: Node, operand: jax.Array, matrix: jax.Array) -> jax.Array:
                product = _matmul_p.bind(operand.astype(FLOAT), matrix, matmul=node.parameter)
                return product + now[probes[node].node] if node in probes else product

            values = dict(zip(outputs, evaluate(outputs, now, multiply), strict=True))
            return [values[port.node] for port in written], [values[node] for node in outputs]

        point = [known[port.node] for port in variables]
        _, pull_back, values = jax.vjp(step, *point, has_aux=True)
        return values, pull_back(list(arrays[len(inputs) :]))

    def tidied(node: Node, operands: list[Node]) -> Node:
        if node.operation == "matmul":
            return make_node("matmul", FLOAT, node.shape, operands, node.parameter["matmul"])
        is_probed = node.operation == "add" and operands[1] in zeros
        return operands[0] if is_probed else with_operands(node, operands)

    values, gradients = call(step_and_pullback, *inputs, *nodes_of(given))
    nodes = rewrite([*values, *gradients], tidied)
    return nodes[: len(values)], nodes[len(values) :]
