"""The folds of a stage: loops over their terms, which many threads share."""

import functools
import operator
from collections.abc import Callable, Sequence

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.arithmetic import (
    LARGEST_ANGLE,
    Share,
    as_pair,
    combiner,
    evaluate,
    total,
)
from pallas_kernels.recurrence.codegen.gather import Gathers, locate
from pallas_kernels.recurrence.codegen.matmul import Region
from pallas_kernels.recurrence.codegen.tables import Tables
from pallas_kernels.recurrence.codegen.thread_tile import Buffers, Position, ThreadTile
from pallas_kernels.recurrence.ir.graph import ancestors, dependents
from pallas_kernels.recurrence.ir.nodes import Node, make_input
from pallas_kernels.recurrence.ir.operations import (
    COMPARISONS,
    INTEGER,
    ROW,
    TERM,
    UNIT,
    Load,
    is_float,
)
from pallas_kernels.recurrence.planning.config import FoldTiling
from pallas_kernels.recurrence.planning.matmul_tiling import PAIRS, TILE
from pallas_kernels.recurrence.planning.problem import ceil_div
from pallas_kernels.simt import Global, Shared, Value, split_index

_UNROLLED_OPERATIONS = 96  # about so many, so that several terms' loads are in flight together


class SharedFold:
    """One fold. Like a product's partial sums, its `partials` are `[part, row, unit]`.

    Of 64 bits, a pair's two units each have such an array.
    """

    def __init__(
        self,
        node: Node,
        tiling: FoldTiling,
        gathers: Gathers,
        partials: Region,
        position: Position,
        tables: Buffers,
    ) -> None:
        self.node, self.tiling, self.gathers, self.partials = node, tiling, gathers, partials
        self.gpu, self.config = gathers.gpu, gathers.config
        self.position, self.tables = position, tables
        self.kept: FoldPart | None = None
        if self.config.table_registers:
            self.kept = self._part(simt.minimum(self.gpu.thread, tiling.tasks - 1), 0)
            self.kept.load_tables(node.parameter.terms)

    def compute(self, step: Value) -> None:
        """Every thread of the block calls it, once the operands are on their way."""
        gpu, config, tiling = self.gpu, self.config, self.tiling
        inbox = functools.partial(self.gathers.region.inbox, step)

        def fold(task: Value) -> None:
            if not (own := self.kept):
                own = self._part(task, step & config.row_sets - 1)
                own.load_tables(own.together * 3 // 2)  # before it waits for the operands
            part, row, pair = self._split(task)
            share = as_pair(own.compute(inbox() + row * self.gathers.row_words))
            self._post(step, part, row, pair, gpu.pack(share, share[0].dtype))

        def take(task: Value) -> None:
            gpu.when(self._is_real(self._split(task)[2]), lambda: fold(task))

        def pad(task: Value) -> None:
            line, pair = split_index(task, padding)
            zeros = [simt.int32(0)] * tiling.fold.result_words
            self._post(step, *split_index(line, config.rows), tiling.pairs + pair, zeros)

        self._share_out(tiling.tasks, take)
        inbox()  # a thread with no task must not get ahead of the exchange
        if tiling.scatters:  # every block waits for a whole inbox
            padding = tiling.blocks * tiling.own_pairs - tiling.pairs
            self._share_out(tiling.parts * config.rows * padding, pad)

    def receive(self, step: Value, tile: ThreadTile) -> Share:
        gpu, node, tiling = self.gpu, self.node, self.tiling
        pair = tile.unit_tile * PAIRS + tile.pair if node.width else simt.int32(0)
        row = simt.minimum(tile.row, self.config.rows - 1)
        first = self.partials.inbox(step) + 2 * (row * tiling.own_pairs + pair)
        where = (pair < tiling.own_pairs) & self._is_real(pair)
        combine, identity = combiner(gpu, node)

        def of_part(part: int) -> Share:
            starts = range(2 * part * tiling.rows * tiling.own_pairs, tiling.words, 2 * self._sums)
            loaded = [word for start in starts for word in gpu.load(first + start, 2, where)]
            return gpu.unpack(loaded, identity.dtype)

        sides = zip(*map(of_part, range(tiling.all_parts)), strict=True)
        sums = [total(side, combine) for side in sides]
        return [x.astype(node.dtype) for x in sums[: 2 if node.width else 1]]

    @property
    def _sums(self) -> int:
        """The pairs of partial sums that a block gets."""
        return self.tiling.words // self.tiling.fold.result_words

    def _share_out(self, tasks: int, take: Callable[[Value], None]) -> None:
        gpu, threads = self.gpu, self.config.threads

        def take_turn(turn: Value | int, _: None) -> None:
            task = turn * threads + gpu.thread
            gpu.when(task < tasks, lambda: take(task))

        if tasks <= threads:
            take_turn(0, None)
        else:
            gpu.loop(ceil_div(tasks, threads), take_turn, None)

    def _post(self, step: Value, part: Value, row: Value, pair: Value, words: list[Value]) -> None:
        tiling, owner = self.tiling, None
        if tiling.scatters:
            owner, pair = split_index(pair, tiling.own_pairs)
        place = Shared(2 * ((self._of_all(part) * tiling.rows + row) * tiling.own_pairs + pair))
        for i in range(0, len(words), 2):
            self.partials.post(step, owner, place + i * self._sums, words[i : i + 2])

    def _split(self, task: Value) -> tuple[Value, Value, Value]:
        """A task's part, row and pair. Neighbouring threads should read neighbouring words."""
        loads = [x for x in ancestors([self.node.parameter.body]) if _stride(x) and x.width]
        if loads and all(abs(_stride(x)) == 1 for x in loads):
            line, part = split_index(task, self.tiling.parts)
            return part, *split_index(line, self.tiling.pairs)
        line, pair = split_index(task, self.tiling.pairs)
        return *split_index(line, self.config.rows), pair

    def _part(self, task: Value, row_set: Value | int) -> "FoldPart":
        config, position, (part, row, pair) = self.config, self.position, self._split(task)
        row += (position.row_group * config.row_sets + row_set) * config.rows
        row += position.weight_set * config.problem.batch
        tables = Tables(self.gpu, config.problem, self.tables, position, row)
        unit = 2 * pair if self.tiling.scatters else self._own_unit(pair)
        starts = self.gathers.starts_of(self.node)
        return FoldPart(self.node, tables, starts, unit, self._of_all(part), self.tiling.all_parts)

    def _of_all(self, part: Value) -> Value:
        """Which of all the blocks' parts one of this block's is."""
        return self.position.rank * self.tiling.parts + part if self.tiling.scatters else part

    def _own_unit(self, pair: Value) -> Value:
        """The first of one of the block's own pairs."""
        width = self.node.width
        return 2 * pair + (self.position.rank * self.config.tiles(width) * TILE if width else 0)

    def _is_real(self, pair: Value) -> Value | bool:
        return self.tiling.scatters or self._own_unit(pair) < max(1, self.node.width)


class FoldPart:
    """Every `parts`-th term of a pair of units, from the `part`-th on.

    The fold's operands lie at `starts` in a row of memory.
    """

    def __init__(
        self,
        node: Node,
        tables: Tables,
        starts: Sequence[int],
        unit: Value,
        part: Value | int = 0,
        parts: int = 1,
    ) -> None:
        self.node, self.tables, self.starts = node, tables, starts
        self.gpu, self.fold, self.part, self.parts = tables.gpu, node.parameter, part, parts
        self.nodes, self.term = ancestors([self.fold.body]), make_input(TERM, ROW, INTEGER)
        self.varying = dependents([self.term, *filter(_stride, self.nodes)], self.nodes)
        self.combine, self.identity = combiner(self.gpu, node)
        self.count, self.left_over = divmod(self.fold.terms, parts)
        fitting = _UNROLLED_OPERATIONS // (1 + len(self.varying))
        self.together = 16 if fitting >= 16 else 8 if fitting >= 8 else 4  # terms in a round
        # A maximum must equal one of the terms that another fold compares it with.
        compares = any(x.operation in COMPARISONS and is_float(x.operands[0]) for x in self.nodes)
        self.is_exact = compares or self.fold.reduction in ("reduce_max", "reduce_min")
        last = max(0, node.width - 1)
        unit = simt.minimum(unit, last // 2 * 2)
        self.fixed = {make_input(UNIT, node.width, INTEGER): [unit, simt.minimum(unit + 1, last)]}
        self.kept: list[dict[Node, Share]] = []

    def load_tables(self, most: int) -> None:
        """Loads what no operand decides: for all terms if they are few, or else for a round."""
        reads = [node for node in self.nodes if node.operation == "read"]
        changing = dependents(reads, self.nodes)
        lookups = [x for x in self.nodes if x.operation == "lookup" and x not in changing]
        wanted = [x for x in lookups if x not in self.varying]
        self.fixed = self._evaluate(wanted, self.fixed, None)
        count = self.count + bool(self.left_over)
        for index in range(count if count <= most else self.together):
            self.kept.append(self._evaluate(lookups, self.fixed, None, *self._place(0, index)))

    def compute(self, row: Shared | Global) -> Share:
        same = [node for node in self.nodes if node not in self.varying]
        add_terms = functools.partial(self._add_terms, row, self._evaluate(same, self.fixed, row))

        def take_round(number: Value, so_far: Share) -> Share:
            return self._added([so_far, add_terms(number * together, range(done, done + together))])

        done, together = min(len(self.kept), self.count), self.together
        shares = [add_terms(0, range(done))] if done else []
        if (rounds := (self.count - done) // together) > 1:
            start = shares[0] if shares else self._added([[self.identity]])
            shares = [self.gpu.loop(rounds, take_round, start)]
            done += rounds * together
        rest = range(done, self.count + bool(self.left_over))
        return self._added([*shares, add_terms(0, rest)] if rest else shares)

    def _add_terms(
        self, row: Shared | Global, fixed: dict[Node, Share], first: Value | int, indices: range
    ) -> Share:
        """A sine that takes any angle has a branch. All these terms share one, and so overlap."""

        def term(index: int, angles: list[Value] | None) -> Share:
            known = (self.kept[index] if index < len(self.kept) else {}) | fixed
            share = self._evaluate([body], known, row, *self._place(first, index), angles)[body]
            if index < self.count:
                return share
            return [simt.where(self.part < self.left_over, x, self.identity) for x in share]

        body, angles = self.fold.body, list[Value]()
        share = self._added([term(index, None if self.is_exact else angles) for index in indices])
        if not angles:
            return share
        is_large = total([abs(angle) > LARGEST_ANGLE for angle in angles], operator.or_)
        return self.gpu.when(is_large, lambda: self._added([term(i, None) for i in indices]), share)

    def _added(self, shares: Sequence[Share]) -> Share:
        sides = (0, -1) if self.node.width else (0,)
        return [total([share[side] for share in shares], self.combine) for side in sides]

    def _place(self, done: Value | int, index: int) -> tuple[Value | int, int]:
        """The part's term `done + index`, as a value and a constant. One too many is the last."""
        part = simt.minimum(self.part, self.left_over - 1) if index == self.count else self.part
        return part + done * self.parts, index * self.parts

    def _evaluate(
        self,
        wanted: Sequence[Node],
        known: dict[Node, Share],
        row: Shared | Global | None,
        first: Value | int = 0,
        later: int = 0,
        angles: list[Value] | None = None,
    ) -> dict[Node, Share]:
        """What is known once some nodes of term `first + later` are."""

        def load(node: Node, positions: Share) -> Share:
            own = node.parameter
            positions, offset = [x + first * own.stride for x in positions], later * own.stride
            if node.operation == "lookup":
                return self.tables.look_up(node, positions, offset)
            assert row is not None
            places, widths = ([x[i] for i in own.source] for x in (self.starts, self.fold.widths))
            positions = [simt.clip(x, 0, sum(widths) - 1) if own.clamped else x for x in positions]
            return [self.gpu.load(row + locate(x, places, widths) + offset)[0] for x in positions]

        values = known | {self.term: [simt.int32(first + later)]}
        exact = self.nodes if self.is_exact else []
        compute = functools.partial(evaluate, self.gpu, precise_math=True, reproducible=exact)
        compute(wanted, values, load=load, angles=angles)
        return values


def _stride(node: Node) -> int:
    return node.parameter.stride if isinstance(node.parameter, Load) else 0
