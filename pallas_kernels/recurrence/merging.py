"""Rewrites a sum that waits for another reduction, so that the two can share a stage.

A layer norm takes a mean and then a variance, and its derivative two sums in a row as well. Each
wait costs about as much as a matmul's.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from pallas_kernels.recurrence.expression import (
    FLOAT,
    ROW,
    Node,
    ancestors,
    apply,
    constant,
    deviations_of,
    reduce,
    squared,
    with_operands,
)
from pallas_kernels.recurrence.program import stage_depths

Terms = tuple[Node, ...]  # of a sum over a row, one for each slice


def merge_variances(outputs: Sequence[Node]) -> list[Node]:
    """The same values, but for rounding, with no variance that waits for a mean."""
    return _rewrite_sums(outputs, _sum_of_squares)


def drop_centred_terms(outputs: Sequence[Node], kept: Iterable[Node]) -> list[Node]:
    """Leaves r·(x - mean) out of each sum over a row, where the row shares r, as it adds up to 0.

    A norm's derivative has such a term, whose r is another sum. What leads to `kept` is unchanged.
    """

    def shortened(total: Node) -> Node:
        terms = _uncentred(total.operands, total.parameter)
        return reduce("reduce_sum", terms, total.parameter) if terms else constant(0)

    return _rewrite_sums(outputs, shortened, ancestors(kept))


def _rewrite_sums(
    outputs: Sequence[Node], rule: Callable[[Node], Node], kept: Sequence[Node] = ()
) -> list[Node]:
    new = {node: node for node in kept}
    for node in ancestors(outputs, kept):
        new[node] = with_operands(node, (new[each] for each in node.operands))
        if node.operation == "reduce_sum" and node.dtype == FLOAT:
            new[node] = rule(new[node])
    return [new[output] for output in outputs]


def _mean(total: Node) -> Node:
    return apply("div", total, constant(sum(total.parameter)))


def _is_mean(node: Node, terms: Terms, widths: Sequence[int]) -> bool:
    """Whether it is the mean of these slices, taken in any order."""
    total = node.operands[0] if node.operands else node
    if total.operation != "reduce_sum" or node is not _mean(total):
        return False
    summed = zip(total.operands, total.parameter, strict=True)
    return Counter(summed) == Counter(zip(terms, widths, strict=True))


def _sum_of_squares(total: Node) -> Node:
    """Σ(x - m)² is the spread of x about its own mean, plus n·(mean - m)². Nothing cancels."""
    differences, widths = list(map(squared, total.operands)), total.parameter
    if not all(each and each.operation == "sub" for each in differences):
        return total
    xs, centres = zip(*(each.operands for each in differences if each), strict=True)
    depths, centre = stage_depths(ancestors([total])), centres[0]
    if (
        set(centres) != {centre}
        or centre.width != ROW
        or depths[centre] <= max(depths[x] for x in xs)
    ):
        return total
    if _is_mean(centre, xs, widths):
        return deviations_of(centre.operands[0])
    plain = reduce("reduce_sum", xs, widths)
    distance = apply("square", apply("sub", _mean(plain), centre))
    return apply("add", deviations_of(plain), apply("mul", constant(sum(widths)), distance))


def _uncentred(terms: Terms, widths: Sequence[int]) -> Terms | None:
    """Terms with the same sum but no centred parts, or None if they have no others."""
    if len({term.operation for term in terms}) > 1:
        return terms

    def applied(*operands: Terms) -> Terms:
        return tuple(apply(terms[0].operation, *each) for each in zip(*operands, strict=True))

    def is_shared(operand: Terms) -> bool:
        return len(set(operand)) == 1 and operand[0].width == ROW

    match terms[0].operation, list(zip(*(term.operands for term in terms), strict=False)):
        case "sub", [xs, centres] if is_shared(centres) and _is_mean(centres[0], xs, widths):
            return None
        case "add" | "add_any", [first, second]:
            parts = _uncentred(first, widths), _uncentred(second, widths)
            return applied(parts[0], parts[1]) if parts[0] and parts[1] else parts[0] or parts[1]
        case "neg", [negated]:
            return (rest := _uncentred(negated, widths)) and applied(rest)
        case "mul", [factors, scaled] if is_shared(factors):
            return (rest := _uncentred(scaled, widths)) and applied(factors, rest)
        case "mul" | "div", [scaled, factors] if is_shared(factors):
            return (rest := _uncentred(scaled, widths)) and applied(rest, factors)
    return terms
