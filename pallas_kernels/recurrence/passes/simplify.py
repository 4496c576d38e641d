"""Rewrites a sliced program to do less. Each rewrite says when it is exact, infinities included.

The two that matter are for norms. A layer norm takes a mean and then a variance, and its derivative
two sums in a row as well. Each wait for a sum costs about as much as a product.
"""

import functools
from collections import Counter
from collections.abc import Sequence

from pallas_kernels.recurrence.ir.graph import ancestors, rewrite
from pallas_kernels.recurrence.ir.nodes import (
    Node,
    apply,
    constant,
    deviations_of,
    is_zero,
    reduce,
    squared,
    with_operands,
)
from pallas_kernels.recurrence.ir.operations import FLOAT, ROW
from pallas_kernels.recurrence.ir.program import OUTPUTS, Port, Program, nodes_of

Terms = tuple[Node, ...]  # of a sum over a row, one for each slice
_DEEPEST = 12  # operations between a sum and a centred term that it is searched for


def simplify(program: Program) -> Program:
    """The same values, but for rounding."""
    program = program.with_outputs(rewrite(program.outputs, _drop_needless))
    program = program.map_ports(_without_last_rounding, ["results", "totals"])
    values = ancestors(nodes_of(port for port in program.ports(OUTPUTS) if not port.primal))
    unchanged = {node: node for node in values}
    program = program.with_outputs(rewrite(program.outputs, _drop_centred_terms, unchanged))
    return program.with_outputs(rewrite(program.outputs, _merge_variance))


def _drop_needless(node: Node, operands: list[Node]) -> Node:
    """x + 0 is x, but for the sign of a zero. A product's result may keep all its bits."""
    if node.operation == "add" and any(map(is_zero, operands)):
        return operands[is_zero(operands[0])]
    rounds_a_result = node.operation == "round_to" and operands[0].operation == "result"
    if rounds_a_result and operands[0].operands[0].parameter.dtype == node.parameter:
        return operands[0]
    return with_operands(node, operands)


def _without_last_rounding(port: Port) -> Port:
    """A store rounds by itself, and a gradient is rounded once it has been summed."""

    def unrounded(node: Node) -> Node:
        is_needless = node.operation == "round_to" and (port.primal or node.parameter == port.dtype)
        return node.operands[0] if is_needless else node

    return port.with_nodes(map(unrounded, port.nodes))


def _merge_variance(node: Node, operands: list[Node]) -> Node:
    """Σ(x - mean)² becomes a reduction of x itself, which needn't wait for the mean.

    Both are NaN if any x isn't finite. That doesn't hold for another centre than x's own mean.
    """
    node = with_operands(node, operands)
    differences = [squared(term) for term in operands] if _is_float_sum(node) else [None]
    if not all(each and each.operation == "sub" for each in differences):
        return node
    xs, centres = zip(*(each.operands for each in differences if each), strict=True)
    is_variance = len(set(centres)) == 1 and _is_mean(centres[0], xs, node.parameter)
    return deviations_of(centres[0].operands[0]) if is_variance else node


def _drop_centred_terms(node: Node, operands: list[Node]) -> Node:
    """Leaves r·(x - mean) out of a sum over a row, where the row shares r, as it adds up to 0.

    A norm's derivative has such a term, whose r is another sum. If r or x isn't finite, the term
    would be NaN. So this is only for gradients, which may be finite where scan's are not.
    """
    if not _is_float_sum(node):
        return with_operands(node, operands)

    @functools.cache
    def uncentred(terms: Terms, depth: int) -> Terms | None:
        """Terms with the same sum but no centred parts, or None if they have no others."""
        if depth > _DEEPEST or len({term.operation for term in terms}) > 1:
            return terms

        def applied(*operands: Terms) -> Terms:
            return tuple(apply(terms[0].operation, *each) for each in zip(*operands, strict=True))

        match terms[0].operation, list(zip(*(term.operands for term in terms), strict=False)):
            case "sub", [xs, means] if _is_shared(means) and _is_mean(means[0], xs, node.parameter):
                return None
            case "add", [first, second]:
                left, right = uncentred(first, depth + 1), uncentred(second, depth + 1)
                return applied(left, right) if left and right else left or right
            case "neg", [negated]:
                return (rest := uncentred(negated, depth + 1)) and applied(rest)
            case "mul", [factors, scaled] if _is_shared(factors):
                return (rest := uncentred(scaled, depth + 1)) and applied(factors, rest)
            case "mul" | "div", [scaled, factors] if _is_shared(factors):
                return (rest := uncentred(scaled, depth + 1)) and applied(rest, factors)
        return terms

    terms = uncentred(tuple(operands), 0)
    return reduce("reduce_sum", terms, node.parameter) if terms else constant(0)


def _is_float_sum(node: Node) -> bool:
    return node.operation == "reduce_sum" and node.dtype == FLOAT


def _is_shared(terms: Terms) -> bool:
    return len(set(terms)) == 1 and terms[0].width == ROW


def _is_mean(node: Node, terms: Terms, widths: Sequence[int]) -> bool:
    """Whether it is the mean of these slices, taken in any order."""
    total = node.operands[0] if node.operands else node
    if not _is_float_sum(total) or node is not apply("div", total, constant(sum(total.parameter))):
        return False
    summed = zip(total.operands, total.parameter, strict=True)
    return Counter(summed) == Counter(zip(terms, widths, strict=True))
