"""A program as text."""

from collections.abc import Iterator

from pallas_kernels.recurrence.ir.graph import ancestors
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.operations import Equation, Fold, Load, Matmul, Product, Table
from pallas_kernels.recurrence.ir.program import INPUTS, OUTPUTS, Port, Program, nodes_of


def print_program(program: Program) -> str:
    """Its inputs, a line for each node of a step, and its outputs."""
    return "\n".join(_lines(program))


def _lines(program: Program) -> Iterator[str]:
    numbers: dict[Node, int] = {}

    def name(node: Node) -> str:
        if node.operation == "constant":
            return str(node.parameter)
        return f"%{numbers.setdefault(node, len(numbers))}"

    def ports(kinds: tuple[str, ...]) -> Iterator[str]:
        for kind in filter(lambda kind: getattr(program, kind), kinds):
            yield f"{kind.replace('_', ' ')}:"
            for port in getattr(program, kind):
                maps = [f" at {each}" for each in port.maps] or [""] * len(port.nodes)
                nodes = ", ".join(name(x) + at for x, at in zip(port.nodes, maps, strict=True))
                yield f"  {port.name}: {_port_type(port)} = {nodes}"

    if program.heads > 1:
        yield f"{program.heads} heads"
    yield from ports(INPUTS)
    yield "step:"
    for node in ancestors(program.outputs, nodes_of(program.ports(INPUTS))):
        if node.operation != "constant":
            operands = " ".join(map(name, node.operands))
            line = f"{name(node)}: {node.dtype}{list(node.shape)} = {node.operation} {operands}"
            yield f"  {line} {_parameter(node)}".rstrip()
    yield from ports(OUTPUTS)


def _port_type(port: Port) -> str:
    rows = f", rows at strides {list(port.row_strides)}" if any(port.row_strides) else ""
    return f"{port.dtype}{list(port.shape or port.widths)}{rows}"


def _parameter(node: Node) -> str:
    match node.parameter:
        case Equation() as equation:
            return f" # {equation.line}"
        case Matmul() | Product() as each:
            words = [getattr(each, "weights", ""), f"in {each.dtype}"]
            words += ["exact"] * each.exact + ["transposed"] * each.transposed
            return f"({', '.join(filter(None, words))})"
        case Fold(reduction, terms, body):
            steps = ", ".join(x.operation for x in ancestors([body] if body else []) if x.operands)
            return f"({reduction} of {terms} terms{steps and ': '}{steps})"
        case Load(Table() as source):
            return f"({source.source})" if isinstance(source.source, str) else ""
        case tuple() if node.operation == "place":
            return f"({', '.join(str(region or 'the rest') for region in node.parameter)})"
    return "" if node.parameter is None or node.operation == "array" else f"({node.parameter})"
