"""Rewrites a sum that waits for another reduction, so that the two can share a stage.

A layer norm takes a mean and then a variance, and its derivative two sums in a row as well. Each
wait costs about as much as a matmul's.
"""

import functools
from collections.abc import Sequence

from pallas_kernels.recurrence.expression import (
    FLOAT,
    ROW,
    Node,
    ancestors,
    apply,
    constant,
    reduce,
    squared,
    with_operands,
)
from pallas_kernels.recurrence.program import stage_depths

_ONE = constant(1)
_MOST_SUMS = 2  # that one sum may become. More would cost more registers than a stage is worth.

Expansion = dict[Node, Node]  # a sum of products: each factor that a row shares, and what it scales


def merge_reductions(outputs: Sequence[Node]) -> list[Node]:
    """The same values, but for rounding, in as few stages as these rules find."""
    new: dict[Node, Node] = {}
    for node in ancestors(outputs):
        new[node] = rebuilt = with_operands(node, (new[each] for each in node.operands))
        if node.operation == "reduce_sum" and node.dtype == FLOAT:
            new[node] = _sum_of_squares(rebuilt) or _factored(rebuilt) or rebuilt
    return [new[output] for output in outputs]


def _sum_of_squares(total: Node) -> Node | None:
    """Σ(x - m)² is the spread of x about its own mean, plus n·(mean - m)². Nothing cancels."""
    differences = list(map(squared, total.operands))
    if not all(each and each.operation == "sub" for each in differences):
        return None
    xs, centres = zip(*(each.operands for each in differences if each), strict=True)
    depths, centre = stage_depths(ancestors([total])), centres[0]
    if (
        set(centres) != {centre}
        or centre.width != ROW
        or depths[centre] <= max(depths[x] for x in xs)
    ):
        return None
    count = constant(sum(total.parameter))
    mean = apply("div", reduce("reduce_sum", xs, total.parameter), count)
    offset = apply("mul", count, apply("square", apply("sub", mean, centre)))
    return apply("add", reduce("reduce_spread", xs, total.parameter), offset)


def _factored(total: Node) -> Node | None:
    """Σ(a + r·b) is Σa + r·Σb, where r is a late value that the whole row shares."""
    depths = stage_depths(ancestors([total]))
    if (last := depths[total] - 1) == 0:
        return None

    @functools.cache
    def expand(node: Node) -> Expansion | None:
        if depths[node] < last:
            return {_ONE: node}
        if node.width == ROW:
            return {node: _ONE}
        if node.operation not in ("add", "add_any", "sub", "neg", "mul", "div"):
            return None
        parts = [expand(operand) for operand in node.operands]
        return _combine(node.operation, [each for each in parts if each]) if all(parts) else None

    sums: dict[Node, list[tuple[Node, int]]] = {}
    for term, width in zip(total.operands, total.parameter, strict=True):
        if (expansion := expand(term)) is None:
            return None
        for factor, scaled in expansion.items():
            sums.setdefault(factor, []).append((scaled, width))
    if len(sums) > _MOST_SUMS:
        return None
    terms = [_times(key, reduce("reduce_sum", *zip(*sums[key], strict=True))) for key in sums]
    return functools.reduce(functools.partial(apply, "add"), terms)


def _combine(operation: str, parts: list[Expansion]) -> Expansion | None:
    first, last = parts[0], parts[-1]
    if operation in ("neg", "sub"):
        last = {factor: apply("neg", scaled) for factor, scaled in last.items()}
    if operation == "neg":
        return last
    if operation in ("add", "add_any", "sub"):
        return (
            first
            | last
            | {key: apply("add", first[key], last[key]) for key in first if key in last}
        )
    if operation == "mul" and len(last) > 1:
        first, last = last, first
    if len(last) > 1:
        return None
    [(factor, scaled)], join = last.items(), _times if operation == "mul" else _over
    return {join(key, factor): join(value, scaled) for key, value in first.items()}


def _times(a: Node, b: Node) -> Node:
    return b if a is _ONE else a if b is _ONE else apply("mul", a, b)


def _over(a: Node, b: Node) -> Node:
    return a if b is _ONE else apply("div", a, b)
