"""Block-diagonal products, as heads or block by block.

If every product has the same blocks and nothing joins them, each block is a *head*: a recurrence of
its own, which other threads can run. Otherwise each block gets a product of its own. Filling one
large matrix with zeros would not do, since zero times an infinity would spoil the other blocks.
"""

import dataclasses
from collections.abc import Sequence

from pallas_kernels.recurrence.ir.graph import rewrite
from pallas_kernels.recurrence.ir.index_maps import (
    IndexMap,
    NotAffineError,
    compose,
    run,
    strided,
)
from pallas_kernels.recurrence.ir.nodes import (
    Node,
    block_count,
    block_shape,
    make_node,
    place,
    view,
    with_operands,
)
from pallas_kernels.recurrence.ir.operations import FLOAT, Load, NotFusableError, Numbers
from pallas_kernels.recurrence.ir.program import INPUTS, OUTPUTS, Port, Program
from pallas_kernels.recurrence.passes.slices import cut_into_slices

MAX_BLOCKS = 16


def separate_blocks(program: Program) -> Program:
    """A flat program with a matmul for each block, unless the blocks are heads.

    Raises:
        NotFusableError: If there are too many, or if no rows were found and they may be those.
    """
    projected = {port.node for port in program.streams if port.matrix}
    matmuls = [
        x for x in program.nodes if x.operation == "matmul" and x.operands[0] not in projected
    ]
    counts = set(map(block_count, matmuls))
    most = max(counts, default=1)
    if most == 1 or (len(counts) == 1 and _count_heads(cut_into_slices(program)) > 1):
        return program
    if not program.batch_shape and any(len(node.operands[1].shape) == 3 for node in matmuls):
        raise NotFusableError("has blocks that may be rows, each with a matrix of its own")
    if most > MAX_BLOCKS:
        raise NotFusableError(f"mixes the {most} blocks of a block-diagonal `dot_general`")

    def by_block(node: Node, operands: list[Node]) -> Node:
        if node.operation != "matmul" or block_count(node) == 1:
            return with_operands(node, operands)
        (operand, matrix), (inner, outer), parts = operands, block_shape(node), []
        for block in range(block_count(node)):
            own = [view(operand, run(block * inner, inner)), matrix]
            matmul = dataclasses.replace(node.parameter, block=block)
            product = make_node("matmul", FLOAT, (outer,), own, matmul)
            parts.append((run(block * outer, outer), product))
        return place(node.size, parts)

    return program.with_outputs(rewrite(program.outputs, by_block))


def split_heads(program: Program) -> Program:
    """A sliced program as that of one head. Its ports' maps still count through all of them."""
    if (heads := _count_heads(program)) == 1:
        return program

    def narrowed(widths: Sequence[int]) -> tuple[int, ...]:
        return tuple(width // heads for width in widths)

    def of_one_head(node: Node, operands: Sequence[Node] = ()) -> Node:
        own = node.parameter
        if node.operation == "product":
            own = dataclasses.replace(own, inner=narrowed(own.inner), outer=narrowed(own.outer))
        return make_node(node.operation, node.dtype, narrowed(node.shape), operands, own)

    program = program.with_outputs(rewrite(program.outputs, of_one_head))
    program = program.map_ports(lambda port: port.with_nodes(map(of_one_head, port.nodes)), INPUTS)
    return program.map_ports(lambda p: p.replace(widths=narrowed(p.widths))).replace(heads=heads)


def _count_heads(program: Program) -> int:
    meetings = [node for node in program.nodes if node.mixes_units or node.operation == "partner"]
    if not meetings or any(node.operation != "product" for node in meetings):
        return 1
    known = (node for node in program.nodes if isinstance(node.parameter, Numbers | Load))
    if any(known):  # they aren't laid out by head
        return 1
    layouts = [node.parameter.layout for node in meetings]
    heads = layouts[0].blocks
    if any(width % heads for port in program.ports(INPUTS + OUTPUTS) for width in port.widths):
        return 1
    # The weights' gradients are taken from a product's operand and from its result's cotangent.
    multiplied = [maps for layout in layouts for maps in (layout.inner, layout.outer)]
    multiplied += [port.maps for port in program.results if _is_of_a_product(port, program)]
    alike = all(layout.blocks == heads for layout in layouts)
    return heads if alike and all(_go_by_head(maps, heads) for maps in multiplied) else 1


def _is_of_a_product(port: Port, program: Program) -> bool:
    is_projection = any(stream.name == port.primal for stream in program.streams)
    return port.matrix is not None and not is_projection


def _go_by_head(maps: Sequence[IndexMap], heads: int) -> bool:
    """Whether each of an array's slices has the same entries of every block, block after block."""
    block = sum(each.size for each in maps) // heads
    for each in maps:
        try:
            first = compose(each, run(0, each.size // heads))
        except NotAffineError:
            return False
        if each != strided(first.offset, (heads, *first.sizes), (block, *first.strides)):
            return False
    return True
