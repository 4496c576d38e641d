"""Turns a step's slices into a graph of nodes, and differentiates it in reverse."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pallas_kernels.recurrence.expression import (
    FLOAT,
    ROW,
    Node,
    Product,
    constant,
    make_input,
    multiply,
    reduce,
)
from pallas_kernels.recurrence.tracing import reductions
from pallas_kernels.recurrence.tracing.entries import Matmul, Output, Reduction, State
from pallas_kernels.recurrence.tracing.units import Slice


@dataclasses.dataclass(frozen=True, eq=False)
class Cut:
    """An array, cut into slices.

    Attributes:
        name: What the kernels call it.
        subject: What it is: a `State`, an `Output`, a `Hoisted` array or a `Matmul`.
        places: For each slice, which entries of the array it has, `[heads, units]`.
        cotangents: The nodes' cotangents, or nothing if the step wasn't differentiated. Those of
            what the step writes are inputs.
    """

    name: str
    subject: Any
    widths: tuple[int, ...]
    places: Sequence[np.ndarray]
    nodes: tuple[Node, ...]
    cotangents: tuple[Node, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """What a step reads and writes, and what goes into and comes out of each of its products."""

    inputs: list[Cut]
    state: list[Cut]
    new_state: list[Cut]
    outputs: list[Cut]
    operands: list[Cut]
    results: list[Cut]

    @property
    def written(self) -> list[Node]:
        return [node for cut in self.new_state + self.outputs for node in cut.nodes]


def build_graph(slices: Sequence[Slice], *, differentiated: bool) -> Graph:
    tape = _Tape(slices, differentiated)
    if differentiated:
        tape.pull_back()

    def cuts(writes: bool, wanted: Callable[[Any], bool]) -> list[Cut]:
        return [tape.cut(*key) for key in tape.arrays if key[1] == writes and wanted(key[0])]

    def is_product(subject: Any) -> bool:
        return isinstance(subject, Matmul) and subject.operand is None

    operands = cuts(True, is_product)
    return Graph(
        inputs=cuts(False, lambda each: not (is_product(each) or isinstance(each, State))),
        state=cuts(False, lambda each: isinstance(each, State)),
        new_state=cuts(True, lambda each: isinstance(each, State)),
        outputs=cuts(True, lambda each: isinstance(each, Output)),
        operands=operands,
        results=[tape.cut(cut.subject, False) for cut in operands],
    )


class _Tape:
    """Each slice's node, and after `pull_back` its cotangent."""

    def __init__(self, slices: Sequence[Slice], differentiated: bool) -> None:
        self.slices, self.differentiated = slices, differentiated
        # By subject and whether it is written: the distinct slices, in the order that it has them.
        self.arrays: dict[tuple[Any, bool], list[Slice]] = {}
        self.terms: dict[Reduction, list[Slice]] = collections.defaultdict(list)
        self.names: dict[Any, str] = {}
        self.first_alike: dict[Slice, Slice] = {}
        seen: dict[Any, Slice] = {}
        for each in slices:
            subject, writes = each.operation.subject, each.operation.writes
            if isinstance(subject, Reduction):
                self.terms[subject] += [each] * writes
            elif each.operation.places is not None:
                key = subject, writes, each.width, each.places.tobytes()
                self.first_alike[each] = seen.setdefault(key, each)
                if seen[key] is each:
                    self.arrays.setdefault((subject, writes), []).append(each)
                    self.names.setdefault(subject, f"{type(subject).__name__} {len(self.names)}")
        for array in self.arrays.values():
            array.sort(key=lambda each: each.places[0, 0])

        self.nodes: dict[Slice, Node] = {}
        for each in slices:
            self.nodes[each] = self._node(each)
        self.cotangents: dict[Slice, Node] = {}
        self._arriving: dict[Slice, list[tuple[Node, int]]] = collections.defaultdict(list)

    def cut(self, subject: Any, writes: bool) -> Cut:
        slices = self.arrays[subject, writes]
        cotangents = [self.cotangents.get(each, constant(0)) for each in slices]
        return Cut(
            self.names[subject],
            subject,
            _widths(slices),
            [each.places for each in slices],
            tuple(self._nodes(slices)),
            tuple(cotangents) if self.differentiated else (),
        )

    def _nodes(self, slices: Sequence[Slice]) -> list[Node]:
        return [self.nodes[each] for each in slices]

    def _node(self, each: Slice) -> Node:
        operation, operands = each.operation, self._nodes(each.operands)
        subject = operation.subject
        if isinstance(subject, Node):
            return subject
        if operation.writes:
            return operands[0]
        if operands:
            return subject.apply(operands, differentiated=self.differentiated)
        if isinstance(subject, Reduction):
            terms = self.terms[subject]
            return reduce(subject.operation, self._nodes(terms), _widths(terms))
        index = self.arrays[subject, False].index(self.first_alike[each])
        if operation.blocks is not None:
            return multiply(self._product(subject), self._nodes(self.arrays[subject, True]))[index]
        return make_input((self.names[subject], index), each.width, operation.dtype)

    def _product(self, matmul: Matmul) -> Product:
        inner, outer = (_widths(self.arrays[matmul, writes]) for writes in (True, False))
        return Product(self.names[matmul], inner, outer, matmul.dtype, matmul.exact)

    def pull_back(self) -> None:
        for each in reversed(self.slices):
            operation, subject = each.operation, each.operation.subject
            if operation.dtype != FLOAT or self.first_alike.get(each, each) is not each:
                continue
            if operation.writes and isinstance(subject, State | Output):
                name = "d " + self.names[subject], self.arrays[subject, True].index(each)
                self._arriving[each].append((make_input(name, each.width), each.width))
            elif operation.writes and isinstance(subject, Matmul):
                self._pull_back_product(subject, each)
            if not self._arriving[each]:
                continue
            self.cotangents[each] = cotangent = self._total(each)
            if operation.writes:
                self._send(each.operands[:1], [cotangent], each.width)
            elif each.operands:
                gradients = subject.pull_back(self._nodes(each.operands), cotangent)
                self._send(each.operands, gradients, each.width)
            elif isinstance(subject, Reduction):
                terms = self.terms[subject]
                total = functools.partial(reduce, "reduce_sum", widths=_widths(terms))
                known = self._nodes(terms), self.nodes[each], cotangent
                gradients = reductions.pull_back(subject.operation, *known, total)
                for term, gradient in zip(terms, gradients, strict=True):
                    self._send([term], [gradient], term.width)

    def _pull_back_product(self, matmul: Matmul, operand: Slice) -> None:
        results = self.arrays[matmul, False]
        if any(each in self.cotangents for each in results):
            d_results = [self.cotangents.get(each, constant(0)) for each in results]
            d_operands = multiply(self._product(matmul).transpose(), d_results)
            index = self.arrays[matmul, True].index(operand)
            self._send([operand], [d_operands[index]], operand.width)

    def _send(self, slices: Sequence[Slice], gradients: Sequence[Node | None], width: int) -> None:
        for each, gradient in zip(slices, gradients, strict=True):
            if gradient is not None:
                self._arriving[self.first_alike.get(each, each)].append((gradient, width))

    def _total(self, each: Slice) -> Node:
        """The sum of what arrived. What a whole row shares gets the sum over the row's units."""
        terms = [node for node, width in self._arriving[each] if width == each.width]
        if across := [pair for pair in self._arriving[each] if pair[1] != each.width]:
            assert each.width == ROW
            terms.append(reduce("reduce_sum", *zip(*across, strict=True)))
        return reductions.fold("reduce_sum", terms)


def _widths(slices: Sequence[Slice]) -> tuple[int, ...]:
    return tuple(each.width for each in slices)
