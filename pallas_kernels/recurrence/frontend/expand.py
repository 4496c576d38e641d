"""Replaces the operations that the kernels lack by their expansions (`expansions/`).

Most are expanded after differentiation, so that their derivatives are JAX's own. Those that may
hide a product with weights, or work that needs no carry, are expanded before anything else.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from pallas_kernels.recurrence.frontend.expansions.pairs import from_parts, is_pair, to_parts
from pallas_kernels.recurrence.frontend.rules import NoRuleError, describe, expansion_of
from pallas_kernels.recurrence.frontend.trace import aval_of, call, make_argument, named
from pallas_kernels.recurrence.ir.graph import ancestors, substitute
from pallas_kernels.recurrence.ir.nodes import Node, with_operands
from pallas_kernels.recurrence.ir.operations import NotFusableError
from pallas_kernels.recurrence.ir.program import Port, Program, nodes_of

_TAKE_A_PART = {"real", "imag", "random_unwrap"}
# These are left only beside an operation that has no rule for pairs, which is the one to name.
PARTS_AND_WHOLES = {*_TAKE_A_PART, "complex", "random_wrap"}


def split_pairs(program: Program) -> Program:
    """The program with two arrays for each carry or result that is complex, or a key."""

    def parts(ports: Sequence[Port]) -> list[Node]:
        def of_pair(node: Node) -> list[Node]:
            try:
                return call(lambda x: to_parts([x]), node)
            except NotImplementedError as error:
                raise NotFusableError(f"carries or gives an array {error}") from None

        return [x for node in nodes_of(ports) for x in (of_pair(node) if is_pair(node) else [node])]

    carries, joined = [], {}
    for port in program.carries:
        if is_pair(port):
            carries += [make_argument(aval_of(part)) for part in parts([port])]
            [joined[port.node]] = call(lambda *x, like=port: from_parts(x, [like]), *carries[-2:])
        else:
            carries.append(port.node)
    program = program.with_outputs(substitute(program.outputs, joined))
    return program.replace(
        carries=named("carry", carries),
        next_carries=named("carry", parts(program.next_carries)),
        results=named("output", parts(program.results)),
    )


def expand(program: Program, *, early: bool = False) -> Program:
    """The program with only operations that can be lowered, or that have no rule.

    Custom derivatives are forgotten, and only their functions left. With `early`, just the
    operations on the carry that can't wait are expanded.

    Raises:
        NotFusableError: If an expansion doesn't cover an operation's case.
    """
    return program.with_outputs(_Expander(program, early).expand(program.outputs))


class _Expander:
    def __init__(self, program: Program, early: bool) -> None:
        self.early = early
        self.of_carry = dict.fromkeys(nodes_of(program.carries), True)
        self.of_step = self.of_carry | dict.fromkeys(nodes_of(program.streams), True)
        self.expanded: dict[Node, Node] = {}
        self.results: dict[Any, list[Node] | None] = {}

    def expand(self, results: Sequence[Node]) -> list[Node]:
        for node in ancestors(results, self.expanded):
            new = self._visit(node, [self.expanded[operand] for operand in node.operands])
            self.expanded |= {node: new, new: new}
        return [self.expanded[node] for node in results]

    def varies(self, node: Node) -> bool:
        return _depends(node, self.of_step)

    def _visit(self, node: Node, operands: list[Node]) -> Node:
        node = with_operands(node, operands)
        if not (expansion := expansion_of(node, early=self.early)):
            return node
        if self.early and node.operation not in _TAKE_A_PART and not _depends(node, self.of_carry):
            return node
        equation = node.parameter.equation
        if (key := (equation, node.operands)) not in self.results:
            with (
                source_info_util.user_context(node.parameter.source.traceback),
                equation.ctx.manager,
                jax.numpy_dtype_promotion("standard"),
                jax.numpy_rank_promotion("allow"),
            ):
                try:
                    found = expansion(node, operands, self)
                except NotImplementedError as error:
                    raise NoRuleError(f"uses {describe(node)} {error}") from None
            self.results[key] = found and self.expand(found)
        results = self.results[key]
        return results[node.parameter.index] if results else node


def _depends(node: Node, known: dict[Node, bool]) -> bool:
    """Whether it depends on a node that is known to. All that is found out on the way is kept."""
    for each in ancestors([node], known):
        known[each] = any(known[operand] for operand in each.operands)
    return known[node]
