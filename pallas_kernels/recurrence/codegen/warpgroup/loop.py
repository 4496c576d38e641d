"""One thread's way through all the steps, for a kernel whose only stage is one product.

`TimeLoop` does all that it can while it waits, and keeps the values. Here other warpgroups fill the
waits, and registers are scarce. So inputs are loaded late, and stay packed until they are used.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.arithmetic import Share
from pallas_kernels.recurrence.codegen.step_range import StepRange
from pallas_kernels.recurrence.codegen.time_loop import only, write_zeros_at_skipped_steps
from pallas_kernels.recurrence.codegen.values import (
    Memory,
    ThreadProgram,
    Values,
    accumulate,
    zeros,
)
from pallas_kernels.recurrence.codegen.warpgroup.product import LaneProduct
from pallas_kernels.recurrence.codegen.warpgroup.quads import Packed, Quad, Quads
from pallas_kernels.recurrence.ir.graph import ancestors, frontier
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.program import nodes_of
from pallas_kernels.recurrence.planning.kernel import Kernel, Slot, slots
from pallas_kernels.recurrence.planning.timetable import Timetable
from pallas_kernels.simt import Condition, Machine, Value

ByPair = list[Values]  # what is known of each of a quad's pairs
Totals = list[list[list[Share]]]  # by unit tile, slot and pair. A thread's two rows share them.


class _QuadState(NamedTuple):
    """What a quad carries from one step to the next.

    Attributes:
        late: The last step's results that are yet to be written.
        inputs: Those that the next step reads before its product.
    """

    carries: ByPair
    late: list[Packed]
    inputs: list[Packed]


class _Part(NamedTuple):
    """What a step does before its product, or after it."""

    inputs: list[Slot]
    nodes: list[Node]
    results: list[Slot]
    totals: list[Slot]


def _divide(kernel: Kernel) -> tuple[_Part, list[Node], _Part]:
    """The two parts, and between them what a thread holds meanwhile.

    The first reads only the slices that the operands need, and a row's numbers, such as its mask.
    It does all that it can with those.
    """
    timetable, [stage], totals = Timetable(kernel), kernel.stages, slots(kernel.totals)

    def inputs(nodes: Iterable[Node], known: Iterable[Node] = ()) -> list[Slot]:
        return [kernel.inputs[node] for node in ancestors(nodes, known) if node in kernel.inputs]

    def part(read: list[Slot], nodes: list[Node], due: list[Slot]) -> _Part:
        results = [slot for slot in due if slot not in totals]
        return _Part(read, nodes, results, [slot for slot in due if slot in totals])

    numbers = [slot.node for slot in inputs(timetable.during(0)) if not slot.width]
    read = inputs(stage.operands + numbers)
    before = stage.operands + [n for n in timetable.during(0) if set(inputs([n])) <= set(read)]
    early = [slot for slot in timetable.due(0) if slot.node in before]
    late = [slot for slot in timetable.due(0) + timetable.due(1) if slot not in early]
    after = nodes_of(kernel.next_carries) + [slot.node for slot in late]
    known = {*ancestors(before), *nodes_of(kernel.carries), *stage.products}
    held = [node for node in frontier(after, known) if node not in stage.products]
    return part(read, before, early), held, part(inputs(after, known), after, late)


class WarpgroupLoop:
    """One thread's loop. Its quads are the upper and the lower one of each unit tile in turn."""

    def __init__(
        self,
        gpu: Machine,
        kernel: Kernel,
        by_unit_tile: Sequence[Quads],
        step_range: StepRange,
        memory: Memory,
        product: LaneProduct,
    ) -> None:
        self.gpu, self.kernel, self.by_unit_tile = gpu, kernel, by_unit_tile
        self.step_range, self.memory, self.product = step_range, memory, product
        self.quads = [quad for quads in by_unit_tile for quad in quads]
        [self.node], self.totals = kernel.stages[0].products, slots(kernel.totals)
        self.before, self.held, self.after = _divide(kernel)

    def take_steps(self) -> None:
        steps, carries = self.step_range.steps, slots(self.kernel.carries)

        def start(quad: Quad, inputs: list[Packed]) -> _QuadState:
            loaded = [self._carries(thread.load_carries()) for thread in self._threads(quad)]
            late = [quad.encode(slot, [zeros(slot)] * 2) for slot in self.after.results]
            return _QuadState(loaded, late, inputs)

        states = list(map(start, self.quads, self._load(self.before.inputs, 0)))
        totals = [[[zeros(slot)] * 2 for slot in self.totals] for _ in self.by_unit_tile]
        states, totals = self.gpu.loop(steps, self._take_step, (states, totals))

        for quad, state in zip(self.quads, states, strict=True):
            self._write(
                quad, self.after.results, self.step_range.row(quad.origin, steps - 1), state.late
            )
            self._write(quad, carries, quad.origin.batch_row, _encode(quad, carries, state.carries))
        for (quad, _), sums in zip(self.by_unit_tile, totals, strict=True):
            packed = list(map(quad.encode, self.totals, sums))
            self._write(quad, self.totals, quad.origin.summed_row, packed)
        if self.step_range.skips:
            threads = [thread for quad in self.quads for thread in self._threads(quad)]
            write_zeros_at_skipped_steps(threads, self.step_range)

    def _take_step(
        self, step: Value, state: tuple[list[_QuadState], Totals]
    ) -> tuple[list[_QuadState], Totals]:
        (states, totals), step_range = state, self.step_range
        known = [
            self._compute(quad, self.before, own.carries, own.inputs)
            for quad, own in zip(self.quads, states, strict=True)
        ]
        for quads, *rows in zip(self.by_unit_tile, known[::2], known[1::2], strict=True):
            for index, operand in enumerate(self.node.operands):
                self.product.post(step, quads, index, [[x[operand] for x in row] for row in rows])
        self.product.send()

        for quad, own, values in zip(self.quads, states, known, strict=True):
            last, now = (step_range.row(quad.origin, each) for each in (step - 1, step))
            self._write(quad, self.after.results, last, own.late, step > 0)
            self._write(quad, self.before.results, now, _encode(quad, self.before.results, values))
        totals = self._add(totals, self.before.totals, known)

        def load() -> tuple[list[list[Packed]], ...]:
            return self._load(self.after.inputs, step), self._load(self.before.inputs, step + 1)

        is_last = step == step_range.steps - 1
        sums, (inputs, next_inputs) = self.product.multiply(step, is_last, load)
        known = [self._go_on(*each, sums) for each in zip(itertools.count(), known, inputs)]
        states = list(map(self._state, self.quads, known, next_inputs))
        return states, self._add(totals, self.after.totals, known)

    def _go_on(self, number: int, known: ByPair, inputs: list[Packed], sums: list[Value]) -> ByPair:
        """Computes the rest of a step for one quad, from the product's sums."""
        quad, values = self.quads[number], [dict(only(each, self.held)) for each in known]
        for result in self.kernel.results_of[self.node]:
            shares = self.product.shares(sums, result.parameter, quad.unit_tile)[number % 2]
            for each, share in zip(values, shares, strict=True):
                each[result] = share
        return self._compute(quad, self.after, values, inputs)

    def _state(self, quad: Quad, known: ByPair, inputs: list[Packed]) -> _QuadState:
        pairs = zip(self._threads(quad), known, strict=True)
        carries = [self._carries(thread.next_carries(values)) for thread, values in pairs]
        return _QuadState(carries, _encode(quad, self.after.results, known), inputs)

    def _carries(self, values: Values) -> Values:
        return only(values, nodes_of(self.kernel.carries))

    def _threads(self, quad: Quad) -> list[ThreadProgram]:
        return [ThreadProgram(self.gpu, self.kernel, tile, self.memory, {}) for tile in quad.tiles]

    def _load(self, inputs: Sequence[Slot], step: Value | int) -> list[list[Packed]]:
        """Each quad's. Constants are read at every step too, so that no register keeps them."""
        kernel, step_range, buffers = self.kernel, self.step_range, self.memory.read

        @functools.cache
        def load(number: int, slot: Slot) -> Packed:
            quad, tile = self.quads[number], self.quads[number].origin
            if number >= 2 and not slot.width:  # the first unit tile has the same rows
                return load(number % 2, slot)
            if slot.port in kernel.streams:
                return quad.load(buffers, slot, step_range.row(tile, step), step < step_range.steps)
            if slot.port in kernel.row_constants:
                return quad.load(buffers, slot, tile.batch_row)
            if number % 2:  # the upper quad has the same units
                return load(number - 1, slot)
            return quad.load(buffers, slot, tile.position.weight_set)

        return [[load(number, slot) for slot in inputs] for number in range(len(self.quads))]

    def _compute(
        self, quad: Quad, part: _Part, known: Sequence[Values], inputs: Sequence[Packed]
    ) -> ByPair:
        def compute(pair: int, thread: ThreadProgram) -> Values:
            given = zip(part.inputs, inputs, strict=True)
            read = {slot.node: thread.tile.decode(slot, words[pair]) for slot, words in given}
            return thread.compute(part.nodes, {**known[pair], **read})

        return list(itertools.starmap(compute, enumerate(self._threads(quad))))

    def _write(
        self,
        quad: Quad,
        written: Sequence[Slot],
        row: Value,
        packed: Sequence[Packed],
        where: Condition = True,
    ) -> None:
        for slot, words in zip(written, packed, strict=True):
            quad.store(self.memory.written, slot, row, words, where)

    def _add(self, totals: Totals, due: Sequence[Slot], known: Sequence[ByPair]) -> Totals:
        totals = [[list(pairs) for pairs in own] for own in totals]
        for quad, values in zip(self.quads, known, strict=True):
            for slot, sums in zip(self.totals, totals[quad.unit_tile], strict=True):
                for pair, tile in enumerate(quad.tiles if slot in due else ()):
                    stored = tile.units[slot.width].stored
                    terms = [simt.where(stored, x, 0) for x in values[pair][slot.node]]
                    sums[pair] = accumulate(sums[pair], terms)
        return totals


def _encode(quad: Quad, written: Sequence[Slot], known: ByPair) -> list[Packed]:
    return [quad.encode(slot, [values[slot.node] for values in known]) for slot in written]
