"""Branches as selections, and short inner loops written out."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from pallas_kernels.recurrence.frontend.trace import call, count_operands, inline
from pallas_kernels.recurrence.ir.graph import ancestors, rewrite
from pallas_kernels.recurrence.ir.nodes import Node, with_operands
from pallas_kernels.recurrence.ir.operations import MAX_OPERATIONS, is_float


class Expander(Protocol):
    def expand(self, results: Sequence[Node]) -> list[Node]:
        """The results, with all that leads to them expanded."""

    def varies(self, node: Node) -> bool:
        """Whether a node differs from step to step."""


def cond(node: Node, operands: Sequence[Node], expander: Expander) -> list[Node]:
    """Every branch is computed, and the results of one are selected."""
    (index, *arguments), branches = operands, node.parameter["branches"]
    if platforms := node.parameter.equation.params.get("branches_platforms"):
        own = next(i for i, names in enumerate(platforms) if names is None or "cuda" in names)
        return inline(branches[own], arguments)

    def results(number: int) -> list[Node]:
        found = expander.expand(inline(branches[number], arguments))
        return _guarded(found, ancestors(arguments), call(lambda i: i == number, index), expander)

    cases = zip(*map(results, range(len(branches))), strict=True)
    return [call(lax.select_n, index, *each) for each in cases]


def _guarded(
    results: Sequence[Node], outside: Sequence[Node], taken: Node, expander: Expander
) -> list[Node]:
    """A branch from which no NaN reaches a gradient at the steps that don't take it.

    There, all that enters it is replaced by zero, and so is the cotangent that leaves it. Weights
    must stay the same at every step, so a product has its other operand and its result replaced.
    """
    inside = set(filter(expander.varies, ancestors(results, outside)))

    def guard(node: Node) -> Node:
        if not is_float(node) or node.operation == "constant":
            return node
        return call(lambda taken, x: jnp.where(taken, x, jnp.zeros_like(x)), taken, node)

    def visit(node: Node, operands: list[Node]) -> Node:
        if node not in inside:
            return node
        if node.operation == "dot_general":
            return guard(
                with_operands(node, (guard(x) if expander.varies(x) else x for x in operands))
            )
        pairs = zip(node.operands, operands, strict=True)
        return with_operands(node, (new if old in inside else guard(old) for old, new in pairs))

    return rewrite(results, visit, {node: node for node in outside})


def scan(equation: Any, *arrays: jax.Array) -> list[jax.Array]:
    body, length = equation.params["jaxpr"], equation.params["length"]
    if not 0 < length * len(body.eqns) <= MAX_OPERATIONS:
        raise NotImplementedError(f"for an inner loop of {length} steps")
    constants, carries = count_operands(equation)
    state, streams = arrays[constants:][:carries], arrays[constants + carries :]
    outputs = {}
    for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
        results = jaxpr_as_fun(body)(*arrays[:constants], *state, *(x[step] for x in streams))
        state, outputs[step] = results[:carries], results[carries:]
    return [*state, *map(jnp.stack, zip(*map(outputs.get, range(length)), strict=True))]
