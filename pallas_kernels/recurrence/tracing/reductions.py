"""Sums, maxima and minima, and their derivatives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from pallas_kernels.recurrence.expression import FLOAT, Node, apply, convert

_PAIRWISE = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min"}


def fold(operation: str, terms: Sequence[Node]) -> Node:
    """A reduction across slices, unit by unit."""
    return functools.reduce(functools.partial(apply, _PAIRWISE[operation]), terms)


def pull_back(
    operation: str,
    terms: Sequence[Node],
    result: Node,
    cotangent: Node,
    total: Callable[[Sequence[Node]], Node],
) -> list[Node]:
    """The terms' cotangents. As in JAX, terms that tie for a maximum share its cotangent."""
    if operation == "reduce_sum":
        return [cotangent] * len(terms)
    hits = [convert(apply("eq", term, result), FLOAT) for term in terms]
    share = apply("div", cotangent, total(hits))
    return [apply("mul", share, hit) for hit in hits]


@dataclasses.dataclass(frozen=True)
class Fold:
    """A reduction over a short axis, as an elementwise function of its terms."""

    operation: str

    def apply(self, operands: Sequence[Node], *, differentiated: bool) -> Node:
        return fold(self.operation, operands)

    def pull_back(self, operands: Sequence[Node], cotangent: Node) -> list[Node]:
        total = functools.partial(fold, "reduce_sum")
        return pull_back(self.operation, operands, fold(self.operation, operands), cotangent, total)
