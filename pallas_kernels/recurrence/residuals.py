"""Chooses what the forward pass saves, from which the backward pass computes the rest again.

That is the state, the inputs and the results of the stages, as far as the derivative reads them.
But where it reads only a sum of several, as it does `x·W + b + h·R` for an LSTM's gates, the sum is
saved.
"""

import collections
from collections.abc import Mapping, Sequence

from pallas_kernels.recurrence.expression import Node, ancestors, dependents


def choose_residuals(
    gradients: Sequence[Node],
    forward: Sequence[Node],
    sources: Mapping[Node, str],
    state: set[Node],
) -> dict[Node, str]:
    """The nodes to save, and for each the name of the array that it comes from.

    Args:
        gradients: What the backward pass computes.
        forward: All that the forward pass computes, in `ancestors`' order.
        sources: The nodes that can't be computed again, and their arrays. A sum is said to come
            from the first of its terms' arrays, in this order.
        state: The sources that are never merged, as they must keep all their bits.
    """
    nodes = ancestors(gradients, sources)
    readers = collections.Counter(each for node in nodes for each in set(node.operands))
    readers.update(gradients)
    saved = {node: name for node, name in sources.items() if readers[node]}
    varying, names = dependents(sources, forward), list(sources.values())
    for node in nodes:
        terms = {operand for operand in node.operands if operand in varying}
        if (
            node.operation in ("add", "sub")
            and node in varying
            and all(term in saved and term not in state for term in terms)
            and all(readers[term] == 1 and term.width == node.width for term in terms)
        ):
            saved[node] = min((saved.pop(term) for term in terms), key=names.index)
    return saved
