"""Finds a step's units, and cuts its arrays into slices.

Entries that elementwise operations connect must meet in one thread: they make up a *unit*. Units
that are computed alike can run side by side, and the entries that play one part in each of them
make up a *slice*. So an LSTM's `[4·H]` becomes four slices of H, however its gates were laid out.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array, csgraph

from pallas_kernels.recurrence.expression import ROW, Node
from pallas_kernels.recurrence.tracing.entries import Entries, Matmul, Operation, Reduction


@dataclasses.dataclass(frozen=True, eq=False)
class Slice:
    """Some entries of an operation, one in each unit of a kind.

    Attributes:
        members: Which of the operation's entries they are, `[heads, units]`.
        operands: The slices that it is computed from.
    """

    operation: Operation
    members: np.ndarray
    width: int
    operands: Sequence["Slice"]

    @property
    def places(self) -> np.ndarray:
        """Where its entries lie in what is read or written: in a head's block, or in the whole."""
        operation = self.operation
        assert operation.places is not None
        places = operation.places[self.members]
        if operation.blocks is None or len(self.members) > 1:
            return places
        block_size = operation.subject.shape[1 if operation.writes else 2]
        return operation.blocks[self.members] * block_size + places


def find_slices(entries: Entries) -> list[Slice]:
    """The slices that the step's results need, each after its operands.

    If every product has the same blocks, and nothing else joins them, they are *heads*. Each head
    is then a recurrence of its own, and a slice has a line of members for each.
    """
    operations, live = entries.operations, _live(entries)
    sizes = [len(operation.numbers) for operation in operations]
    owner = np.repeat(np.arange(len(operations)), sizes)
    per_unit = live & ~np.repeat([operation.per_row for operation in operations], sizes)
    kinds = _kinds_of_unit(entries, per_unit)
    kinds = _by_head(entries, kinds, live) or [members[None] for members in kinds]

    columns = [members[..., i] for members in kinds for i in range(members.shape[-1])]
    columns += list(np.flatnonzero(live & ~per_unit).reshape(-1, 1, 1))
    slices: dict[int, Slice] = {}
    for numbers in sorted(columns, key=lambda numbers: numbers[0, 0]):
        first = numbers[0, 0]
        operation = operations[owner[first]]
        members = numbers - operation.numbers[0]
        operands = [slices[operand[members[0, 0]]] for operand in operation.operands]
        width = ROW if operation.per_row else numbers.shape[1]
        slices[first] = Slice(operation, members, width, operands)
    return list(slices.values())


def _live(entries: Entries) -> np.ndarray:
    """Which entries the new state and the outputs need."""
    live, read = np.zeros(entries.count, bool), set()
    for operation in reversed(entries.operations):
        mixes = isinstance(operation.subject, Matmul | Reduction)
        if operation.writes and (not mixes or operation.subject in read):
            live[operation.numbers] = True
        if mixes and live[operation.numbers].any():
            read.add(operation.subject)
        for operand in operation.operands:
            live[operand[live[operation.numbers]]] = True
    return live


def _kinds_of_unit(entries: Entries, per_unit: np.ndarray) -> list[np.ndarray]:
    """For each kind, the entries of each of its units, `[units, entries]`, in matching order."""
    links = [(each.numbers, operand) for each in entries.operations for operand in each.operands]
    ends = np.concatenate(links, axis=1)
    ends = ends[:, per_unit[ends].all(axis=0)]
    graph = coo_array((np.ones(ends.shape[1], bool), ends), shape=(entries.count,) * 2)
    labels = csgraph.connected_components(graph, directed=False)[1]

    numbers = np.flatnonzero(per_unit)
    numbers = numbers[np.argsort(labels[numbers], kind="stable")]
    _, starts, sizes = np.unique(labels[numbers], return_index=True, return_counts=True)
    # Units are alike if their entries name their operands alike: by rank within the unit, or for
    # what the whole row has, by number.
    names = ~np.arange(entries.count)
    names[numbers] = np.arange(len(numbers)) - np.repeat(starts, sizes)
    recipes = np.zeros(entries.count, int)
    for each in entries.operations:
        operands = np.stack([np.zeros_like(each.numbers), *(names[x] for x in each.operands)], 1)
        recipes[each.numbers] = each.numbers[0] + _label_lines(operands)

    kinds = []
    for size in np.unique(sizes):
        units = numbers[starts[sizes == size, None] + np.arange(size)]
        units = units[np.argsort(units[:, 0])]
        labels = _label_lines(recipes[units])
        kinds += [units[labels == label] for label in range(labels.max() + 1)]
    return kinds


def _label_lines(table: np.ndarray) -> np.ndarray:
    """Numbers the distinct lines of a table. Mostly there is just one, which is quick to see."""
    if (table == table[0]).all():
        return np.zeros(len(table), int)
    return np.unique(table, axis=0, return_inverse=True)[1].ravel()


def _by_head(entries: Entries, kinds: list[np.ndarray], live: np.ndarray) -> list[np.ndarray]:
    """Each kind's entries as `[heads, units, entries]`, or nothing if the step has no heads."""
    operations = [each for each in entries.operations if live[each.numbers].any()]
    products = [each for each in operations if each.blocks is not None]
    counts = {each.subject.shape[0] for each in products}
    shares_values = any(each.per_row and not isinstance(each.subject, Node) for each in operations)
    if len(counts) != 1 or (heads := counts.pop()) == 1 or shares_values:
        return []
    blocks, places = np.full((2, entries.count), -1)
    for each in products:
        blocks[each.numbers], places[each.numbers] = each.blocks, each.places

    found = []
    for units in kinds:
        if len(units) % heads:
            return []
        order = np.argsort(blocks[units].max(axis=1), kind="stable")
        members = units[order].reshape(heads, -1, units.shape[1])
        multiplied = members[..., blocks[units[0]] >= 0]
        in_own_block = blocks[multiplied] == np.arange(heads)[:, None, None]
        if not (in_own_block.all() and (places[multiplied] == places[multiplied[0]]).all()):
            return []
        found.append(members)
    return found
