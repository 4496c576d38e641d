"""Walks over a graph of nodes. None recurses, so a step may be as long as it likes."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from pallas_kernels.recurrence.ir.nodes import Node, with_operands


def ancestors(outputs: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """The nodes that `outputs` need beyond the `known` ones, each after its operands."""
    known = known if isinstance(known, Mapping | Set) else set(known)
    seen, order = set[Node](), []
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, operands_done = stack.pop()
        if operands_done:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack += [(operand, False) for operand in reversed(node.operands)]
    return order


def dependents(inputs: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """`inputs`, and all that depend on them through `nodes`, which are in `ancestors`' order."""
    found = set(inputs)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def frontier(outputs: Sequence[Node], known: Iterable[Node]) -> list[Node]:
    """The `known` nodes that computing `outputs` from them reads, constants aside."""
    known = set(known)
    read = [operand for node in ancestors(outputs, known) for operand in node.operands]
    wanted = dict.fromkeys([*outputs, *read])
    return [node for node in wanted if node in known and node.operation != "constant"]


def users(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each of `nodes`, those of them that read it, once for each time that they do."""
    found: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for operand in node.operands:
            found.setdefault(operand, []).append(node)
    return found


def rewrite(
    outputs: Sequence[Node],
    rule: Callable[[Node, list[Node]], Node],
    given: Mapping[Node, Node] | None = None,
) -> list[Node]:
    """`outputs`, with `rule(node, its new operands)` for each node that isn't `given`."""
    new = dict(given or {})
    for node in ancestors(outputs, new):
        new[node] = rule(node, [new[operand] for operand in node.operands])
    return [new[output] for output in outputs]


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`outputs`, with some of the nodes that they need replaced by others of their type."""
    return rewrite(outputs, with_operands, replacements)
