"""Cuts a program's arrays into slices, once it is chosen which moves are gathers.

The work goes backwards from whatever is written. To compute some entries of an array, an
elementwise operation needs the same entries of its operands, and a move needs those at its index
map. That ends at an input, of which any entries can be loaded, or at a *held* array: a carry or a
product, which has one partition into slices. If the wanted entries are only a part of such a slice,
it is cut. If they lie in several, what is written is cut instead. This repeats until nothing is.
"""

import collections
import contextlib
import math
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from pallas_kernels.recurrence.frontend.lowerings import FEW
from pallas_kernels.recurrence.ir.gather_indices import GatherIndices
from pallas_kernels.recurrence.ir.index_maps import (
    IndexMap,
    NotAffineError,
    compose,
    cut,
    locate,
    row_major,
    run,
    strided,
    without_repeats,
)
from pallas_kernels.recurrence.ir.nodes import (
    Node,
    apply,
    block_count,
    block_shape,
    combine,
    convert,
    elementwise,
    from_words,
    known_array,
    make_input,
    make_node,
    multiply,
    reduce,
    to_words,
)
from pallas_kernels.recurrence.ir.operations import (
    BOOL,
    INTEGER,
    MAX_OPERATIONS,
    MOVES,
    PAIRWISE,
    REDUCTIONS,
    ROW,
    Load,
    MatrixLayout,
    NotFusableError,
    Product,
    storage_type,
)
from pallas_kernels.recurrence.ir.program import OUTPUTS, Port, Program, nodes_of, product_name
from pallas_kernels.recurrence.passes.folds import FoldBuilder, load, offset_by
from pallas_kernels.recurrence.planning.matmul_tiling import TILE

_MOST_CUTS = {"input": 24, "matmul": 96}  # of one held array
_MOST_TILES = 4  # of a group that is reduced by shuffles
_BLOCK_UNITS, _MOST_BANDS = 512, 8  # the widest slice that one block holds; the slices of a matrix
_FIRST = run(0, 1)

Slices = dict[IndexMap, Node]  # some of an array's slices, by their entries
Request = tuple[Node, IndexMap]


class TooManySlicesError(Exception):
    """With more gathers there may be fewer."""


class _CutError(Exception):
    """The wanted entries make no single slice. These parts of them may."""

    def __init__(self, parts: Sequence[IndexMap]) -> None:
        self.parts = parts


class Slicer:
    """One attempt, in which the `gathered` moves are gathers. Its result is `sliced`."""

    def __init__(self, program: Program, folds: FoldBuilder, gathered: set[Node]) -> None:
        self.program, self.folds, self.gathered = program, folds, gathered
        held = nodes_of(program.carries) + [n for n in program.nodes if n.operation == "matmul"]
        self.partitions = {node: [run(0, node.size)] for node in held}
        matrices = (x for x in [*program.carries, *program.totals] if _is_folded_matrix(x, program))
        self.bands = {port.node.size: _bands(port) for port in matrices}
        self.partitions |= {x: self._whole(x.size) for x in nodes_of(program.carries)}
        self.cuts = collections.Counter[Node]()
        self.projected = {port.node for port in program.streams if port.matrix}
        # A carry of one number stays with every thread of the row, if each can compute the next.
        self.shared = {node for node in nodes_of(program.carries) if node.size == 1}

        cuts = None
        while cuts != (cuts := self.cuts.total()):
            self.sliced = self._slice_program()
        if len(self.sliced.nodes) > MAX_OPERATIONS:
            raise TooManySlicesError

    def _slice_program(self) -> Program:
        """It is right only if no held array was cut meanwhile."""
        program = self.program
        self.done: dict[Request, Node] = {}
        self.loads: dict[Node, Slices] = {}
        self.known: list[Node] = []  # the constants that the host makes
        self.operands: dict[Node, dict[Node, Slices]] = {}  # of the nodes at which threads meet
        for node in program.nodes:
            if node.operation != "take":  # which may be a part of a fold's body
                self._exchanged(node)

        next_carries = []
        for old, new in zip(program.carries, program.next_carries, strict=True):
            next_carries.append(_port(new, self._cover(new.node, carry=old.node)))
            if old.node in self.shared and next_carries[-1].node.width != ROW:
                self.shared.remove(old.node)
                self.cuts[old.node] += 1
            elif old.node in self.shared:
                next_carries[-1] = next_carries[-1].replace(widths=(ROW,))
        written = program.map_ports(
            lambda port: _port(port, self._cover(port.node, math.prod(port.shape))), OUTPUTS[1:]
        )

        # Some entries were loaded for slices that were cut afterwards.
        used = set(written.replace(next_carries=next_carries).nodes)

        def loaded(ports: Sequence[Port]) -> list[Port]:
            slices = (self.loads.get(port.node, {}).items() for port in ports)
            return list(map(_as_read, ports, ({k: x for k, x in s if x in used} for s in slices)))

        def held(port: Port) -> Port:
            return _as_read(port, {x: self._held(port.node, x) for x in self.partitions[port.node]})

        matrices = {x: x.operands[1].parameter for x in self.partitions if self._is_projection(x)}
        projections = [held(Port.of(product_name(m), x, matrix=m)) for x, m in matrices.items()]
        known = [
            Port(f"known {index}", storage_type(node.dtype), (node,), widths=node.shape)
            for index, node in enumerate(x for x in dict.fromkeys(self.known) if x in used)
        ]
        return written.replace(
            matrices=[],
            constants=loaded(program.constants) + known,
            row_constants=loaded(program.row_constants),
            streams=projections + [port for port in loaded(program.streams) if port.nodes],
            carries=list(map(held, program.carries)),
            next_carries=next_carries,
        )

    def _exchanged(self, node: Node) -> dict[Node, Slices]:
        if node not in self.operands:
            self.operands[node] = {x: self._cover(x, size) for x, size in self._sources(node)}
        return self.operands[node]

    def _sources(self, node: Node) -> list[tuple[Node, int]]:
        """What threads send if they meet at this node, each with its size."""
        if node in self.gathered:
            chain = [node]
            for move in chain:  # the list grows
                chain += [x for x in move.operands if move.operation in MOVES and x not in chain]
            return [(x, x.size) for x in chain if x.operation not in MOVES]
        if node.operation in ("fold", "take"):
            return [(x, x.size) for x in self.folds.sources(node)]
        if node.operation == "matmul" and not self._is_projection(node):
            return [(node.operands[0], block_count(node) * block_shape(node)[0])]
        return [(node.operands[0], node.parameter[0])] if node.operation in REDUCTIONS else []

    def _is_projection(self, node: Node) -> bool:
        if node.operation != "matmul" or node.operands[0] not in self.projected:
            return False
        if block_count(node) > 1:
            raise NotFusableError("projects several parts of a row")
        return True

    def _whole(self, size: int) -> list[IndexMap]:
        """The slices that an array starts with."""
        return list(self.bands.get(size, [run(0, size)]))

    def _cover(self, node: Node, size: int = 0, carry: Node | None = None) -> Slices:
        """All of an array, as slices. If it is the next value of a carry, they are the carry's."""
        pending, slices = list(self.partitions[carry]) if carry else self._whole(size), {}
        while pending:
            entries = pending.pop()
            if carry and entries not in self.partitions[carry]:
                continue
            try:
                slices[entries] = self._slice(node, entries)
            except _CutError as error:
                parts = [compose(entries, part) for part in error.parts]
                pending += parts
                if carry and entries in self.partitions[carry]:
                    self._replace(carry, entries, parts)
            if len(self.done) + len(pending) > 8 * MAX_OPERATIONS:
                raise TooManySlicesError
        return dict(sorted(slices.items(), key=lambda item: item[0].extent.start))

    def _slice(self, node: Node, entries: IndexMap) -> Node:
        """The slice with some entries of an array. This runs `_visit` without recursion."""
        answer = None
        visits: list[tuple[Request, Generator[Request, Any, Node]]] = []
        request: Request | None = node, entries
        while request or visits:
            if request:
                request = request if request[0].shape else (request[0], _FIRST)
                if (answer := self.done.get(request)) is None:
                    visits.append((request, self._visit(*request)))
                request = None
                continue
            try:
                request = visits[-1][1].send(answer)
            except StopIteration as returned:
                answer = self.done[visits.pop()[0]] = returned.value
        assert answer is not None
        return answer

    def _visit(self, node: Node, entries: IndexMap) -> Generator[Request, Node, Node]:
        """Yields the entries that it needs of other arrays, and is sent their slices."""
        if node in self.gathered:
            return self._gather(node, entries)
        if node in self.partitions:
            return self._read_held(node, entries)
        match node.operation:
            case "constant":
                return node
            case "input":
                return self._load(node, entries)
            case "array":
                return self._known(node.parameter.make()[entries.positions()])
            case "take" if table := self.folds.table(node.operands[0]):
                (starts, axes), indices = node.parameter, []
                for index in node.operands[1:]:
                    indices.append((yield index, entries))
                start = self._known(starts.positions()[entries.positions()].astype(INTEGER))
                position = offset_by(start, indices, axes)
                return load("lookup", node.dtype, position, Load(table, clamped=True))
            case "fold" if _is_within_tiles(node, entries):
                return (yield from self._across_partners(node, entries))
            case "fold" if node.parameter.terms > FEW and 2 < _copies(entries) < entries.size:
                raise NotAffineError  # it is better to fold once, and gather the copies
            case "take" | "fold":
                return self.folds.fold(node, entries, self._exchanged(node))
            case "view":
                return (yield node.operands[0], compose(node.parameter, entries))
            case "place":
                for region, operand in zip(node.parameter, node.operands, strict=True):
                    if region is None or _lies_in(entries, region):
                        return (yield operand, locate(entries, region) if region else entries)
            case reduction if reduction in REDUCTIONS:
                [terms] = self.operands[node].values()
                return reduce(reduction, list(terms.values()), _widths(terms), node.dtype)
        operands = []
        for operand in node.operands:
            operands.append((yield operand, entries))
        return elementwise(node.operation, node.dtype, operands, node.parameter)

    def _across_partners(self, node: Node, entries: IndexMap) -> Generator[Request, Node, Node]:
        """A fold for the units that hold its terms, each of which takes its partners' in turn."""
        (*groups, copies), terms, parts = entries.sizes, node.parameter.terms, []
        if copies > TILE:
            sizes, strides = [*groups, TILE], row_major(entries.sizes)
            raise _CutError([strided(first, sizes, strides) for first in range(0, copies, TILE)])
        for first in range(0, terms, copies):
            start, strides = entries.offset + first * node.size, [*entries.strides[:-1], node.size]
            parts.append((yield node.operands[0], strided(start, entries.sizes, strides)))
        join = PAIRWISE[node.parameter.reduction]
        total = combine(join, parts)
        for bit in range(copies.bit_length() - 1):
            partner = make_node("partner", total.dtype, (entries.size,), [total], 1 << bit)
            total = apply(join, total, partner)
        return convert(total, node.dtype)

    def _load(self, node: Node, entries: IndexMap) -> Node:
        """Every thread of a row can load the same entry for itself."""
        width = entries.size if any(entries.strides) else ROW
        entries = entries if width else run(entries.offset, 1)
        loaded = make_input((node.parameter, entries), width, node.dtype)
        return self.loads.setdefault(node, {}).setdefault(entries, loaded)

    def _known(self, values: np.ndarray) -> Node:
        if (array := known_array(values)).operation == "constant":
            return array
        self.known.append(make_input(array.parameter, array.size, array.dtype))
        return self.known[-1]

    # Held arrays

    def _read_held(self, node: Node, entries: IndexMap) -> Node:
        if node in self.shared:
            return self._held(node, _FIRST)
        if 0 in entries.strides:
            return self._read_broadcast(node, entries)
        piece = next(piece for piece in self.partitions[node] if _lies_in(entries, piece))
        if entries != piece:
            _, others = cut(run(0, piece.size), locate(entries, piece))
            self._replace(node, piece, [entries, *(compose(piece, each) for each in others)])
        return self._held(node, entries)

    def _read_broadcast(self, node: Node, entries: IndexMap) -> Node:
        """A few copies of an entry stay in its thread. For more, the whole row is given it."""
        copies = _copies(entries)
        distinct = entries.size // copies
        if distinct == 1 and copies > 2:
            return _shared(self._read_held(node, run(entries.offset, 1)))
        if min(copies, distinct) > FEW:
            raise NotAffineError
        axis = next(i for i, n in enumerate(entries.strides) if (n == 0) == (copies <= FEW))
        sizes, strides = list(entries.sizes), row_major(entries.sizes)
        count, sizes[axis] = sizes[axis], 1
        raise _CutError([strided(i * strides[axis], sizes, strides) for i in range(count)])

    def _held(self, node: Node, entries: IndexMap) -> Node:
        """One of a held array's slices."""
        if node.operation == "input":
            width = ROW if node in self.shared else entries.size
            return make_input((node.parameter, entries), width, node.dtype)
        matrix, matmul = node.operands[1].parameter, node.parameter
        if self._is_projection(node):
            return make_input((product_name(matrix), entries), entries.size)
        [inner], outer = self.operands[node].values(), tuple(self.partitions[node])
        layout = MatrixLayout(matrix, block_count(node), matmul.block, tuple(inner), outer)
        name = matrix if matmul.block is None else f"block {matmul.block} of {matrix}"
        types = matmul.dtype, matmul.exact, matmul.transposed
        product = Product(name, _widths(inner), _widths(outer), *types, layout)
        return multiply(product, list(inner.values()))[outer.index(entries)]

    def _replace(self, node: Node, piece: IndexMap, parts: Sequence[IndexMap]) -> None:
        pieces = [*(each for each in self.partitions[node] if each != piece), *parts]
        self.partitions[node] = sorted(pieces, key=lambda each: each.extent.start)
        self.cuts[node] += 1
        if self.cuts[node] > _MOST_CUTS[node.operation]:
            raise TooManySlicesError

    def _gather(self, move: Node, entries: IndexMap) -> Node:
        sources = self.operands[move]
        if move.operation == "view":  # so that slices which read the same entries are one
            with contextlib.suppress(NotAffineError):
                own = compose(move.parameter, entries)
                move = make_node("view", move.dtype, (own.size,), move.operands, own)
                entries = run(0, own.size)
        indices = GatherIndices(move, entries, tuple((x, tuple(sources[x])) for x in sources))
        self.known.append(make_input(indices, entries.size, INTEGER))
        words = [to_words(x) for slices in sources.values() for x in slices.values()]
        widths = _widths([each for slices in sources.values() for each in slices])
        gathers = [
            make_node("gather", INTEGER, (entries.size,), [self.known[-1], *each], widths)
            for each in zip(*words, strict=True)
        ]
        return from_words(gathers, move.dtype)


def _copies(entries: IndexMap) -> int:
    return entries.size // without_repeats(entries).size


def _is_within_tiles(fold: Node, entries: IndexMap) -> bool:
    """Whether each result is wanted for all its terms, which are neighbours and fill a few tiles.

    That is so for a softmax over groups of 8, 16 or 32 units.
    """
    terms, view = fold.parameter.terms, fold.operands[0]
    view = view.operands[-1] if view.operation == "from_words" else view
    are_neighbours = view.operation == "view" and view.parameter.axes[0] == (terms, 1)
    fit_tiles = TILE % terms == 0 or (terms % TILE == 0 and terms <= _MOST_TILES * TILE)
    is_broadcast = len(entries.axes) > 1 and entries.axes[-1] in ((terms, 0), (min(terms, TILE), 0))
    return are_neighbours and fit_tiles and is_broadcast


def _is_folded_matrix(port: Port, program: Program) -> bool:
    sides = [side for side in port.shape if side > 1]
    folded = (node.operands[0].size for node in program.nodes if node.operation == "fold")
    return len(sides) > 1 and min(sides) > FEW and port.node.size in folded


def _bands(matrix: Port) -> list[IndexMap]:
    """Slices of some lines each. Fewer blocks hold those than would one wide slice."""
    size, sides = matrix.node.size, [side for side in matrix.shape if side > 1]
    counts = range(min(_MOST_BANDS, -(-size // _BLOCK_UNITS)), _MOST_BANDS + 1)
    count = next((n for n in counts if sides[0] % n == 0), counts[0])
    band = -(-sides[0] // count) * (size // sides[0])
    return [run(start, min(band, size - start)) for start in range(0, size, band)]


def _lies_in(entries: IndexMap, region: IndexMap) -> bool:
    """Whether all of the entries do, or none. If just some do, it asks for a cut."""
    inside, outside = cut(entries, region)
    if inside and outside:
        raise _CutError([inside, *outside])
    return inside is not None


def _shared(entry: Node) -> Node:
    """A slice of one unit as a number that the whole row has: a sum of one term."""
    term = convert(entry, INTEGER) if entry.dtype == BOOL else entry
    return convert(reduce("reduce_sum", [term], [1]), entry.dtype)


def _widths(maps: Sequence[IndexMap] | Slices) -> tuple[int, ...]:
    return tuple(each.size for each in maps)


def _port(port: Port, slices: Slices) -> Port:
    maps = sorted(slices, key=lambda each: (each.extent.start, each))
    nodes = tuple(slices[each] for each in maps)
    return port.replace(nodes=nodes, maps=tuple(maps), widths=_widths(maps))


def _as_read(port: Port, slices: Slices) -> Port:
    """Where all the threads of a row read one entry, its slice has the width `ROW`."""
    port = _port(port, slices)
    return port.replace(widths=tuple(node.width for node in port.nodes))
