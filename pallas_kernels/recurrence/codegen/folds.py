"""A thread's loop over the terms of a fold, and its lookups in tables."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from pallas_kernels.recurrence.codegen.arithmetic import Share, combiner, evaluate, total
from pallas_kernels.recurrence.codegen.thread_tile import Buffers, ThreadTile
from pallas_kernels.recurrence.ir.graph import ancestors, dependents
from pallas_kernels.recurrence.ir.nodes import Node, make_input
from pallas_kernels.recurrence.ir.operations import (
    COMPARISONS,
    FLOAT,
    INTEGER,
    ROW,
    TERM,
    UNIT,
    Load,
)
from pallas_kernels.simt import Global, Shared, Value

_UNROLLED_OPERATIONS = 96  # about so many, so that several terms' loads are in flight together


def look_up(
    tile: ThreadTile, tables: Buffers, node: Node, positions: Share, offset: int = 0
) -> Share:
    """Entries of a table, which has a row for each of the batch's or for each set of weights."""
    gpu, own, table, problem = tile.gpu, node.parameter, node.parameter.source, tile.config.problem
    last_row = problem.weight_sets * problem.batch - 1
    row = jnp.minimum(tile.batch_row, last_row) if table.by_row else tile.position.weight_set
    start = tables[table.name].at(row, tile.position.head * table.size) + offset
    if own.in_pairs:
        words = gpu.load(start + positions[0], 2)
    else:
        positions = [jnp.clip(x, 0, table.size - 1) if own.clamped else x for x in positions]
        words = [gpu.load(start + position)[0] for position in positions]
    return gpu.unpack(words) if node.dtype == FLOAT else [x.astype(node.dtype) for x in words]


def locate(position: Value, starts: Sequence[int], widths: Sequence[int]) -> Value:
    """Where an entry lies among some slices. Its position counts no padding."""
    shift, before = jnp.int32(starts[0]), widths[0]
    for start, width in zip(starts[1:], widths[1:], strict=True):
        shift = jnp.where(position >= before, start - before, shift)
        before += width
    return position + shift


def run_fold(
    tile: ThreadTile, node: Node, tables: Buffers, row: Shared | Global, starts: Sequence[int]
) -> Share:
    """A thread's share of a fold, whose operands lie at `starts` in a `row` of memory."""
    gpu, fold = tile.gpu, node.parameter
    nodes, term = ancestors([fold.body]), make_input(TERM, ROW, INTEGER)
    strided = [x for x in nodes if isinstance(x.parameter, Load) and x.parameter.stride]
    varying = dependents([term, *strided], nodes)
    combine, identity = combiner(gpu, node)
    # A maximum must equal one of the terms that another fold compares it with.
    compares = any(x.operation in COMPARISONS and x.operands[0].dtype == FLOAT for x in nodes)
    exact = nodes if compares or fold.reduction in ("reduce_max", "reduce_min") else []

    def loader(first: Value | int, later: int) -> Callable[[Node, Share], Share]:
        def load(node: Node, positions: Share) -> Share:
            own = node.parameter
            positions, offset = [x + first * own.stride for x in positions], later * own.stride
            if node.operation == "lookup":
                return look_up(tile, tables, node, positions, offset)
            places, widths = ([each[i] for i in own.source] for each in (starts, fold.widths))
            positions = [jnp.clip(x, 0, sum(widths) - 1) if own.clamped else x for x in positions]
            return [gpu.load(row + locate(x, places, widths) + offset)[0] for x in positions]

        return load

    compute = functools.partial(evaluate, gpu, precise_math=True, reproducible=exact)
    # A thread that has no units of this width works on the last pair again.
    unit = jnp.minimum(tile.units[node.width].first, max(0, node.width - 1) // 2 * 2)
    units = [unit, jnp.minimum(unit + 1, node.width - 1)]
    fixed = {make_input(UNIT, node.width, INTEGER): units}
    compute([x for x in nodes if x not in varying], fixed, load=loader(0, 0))

    def add_terms(first: Value | int, count: int, so_far: Share | None) -> Share:
        shares = [so_far] if so_far else []
        for later in range(count):
            values = fixed | {term: [jnp.int32(first + later)]}
            compute([fold.body], values, load=loader(first, later))
            shares.append(values[fold.body])
        sides = (0, -1) if node.width else (0,)
        return [total([share[side] for share in shares], combine) for side in sides]

    fitting = _UNROLLED_OPERATIONS // (1 + len(varying))
    together = 16 if fitting >= 16 else 8 if fitting >= 8 else 4
    rounds, share = fold.terms // together * (fold.terms >= 2 * together), None
    if rounds:
        start = [identity] * (2 if node.width else 1)
        share = gpu.loop(rounds, lambda i, x: add_terms(i * together, together, x), start)
    return add_terms(rounds * together, fold.terms - rounds * together, share)
