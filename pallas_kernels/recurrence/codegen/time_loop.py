"""One thread's way through all the steps of a kernel, with its values in registers."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.arithmetic import Share
from pallas_kernels.recurrence.codegen.prefetch import Prefetcher
from pallas_kernels.recurrence.codegen.step_range import StepRange
from pallas_kernels.recurrence.codegen.thread_tile import ThreadTile
from pallas_kernels.recurrence.codegen.values import (
    Memory,
    ThreadProgram,
    Values,
    accumulate,
    zeros,
)
from pallas_kernels.recurrence.ir.graph import ancestors
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.program import nodes_of
from pallas_kernels.recurrence.planning.kernel import Slot, slots
from pallas_kernels.recurrence.planning.timetable import Timetable
from pallas_kernels.simt import Condition, Machine, Shared, Value

Result = TypeVar("Result")


class StageRunner(Protocol):
    """One thread's part in a stage."""

    def send(self, step: Value, tile: ThreadTile, values: Mapping[Node, Share]) -> Any:
        """Gives the stage a tile's operands. The result is for `receive`."""

    def begin(self) -> None:
        """Called once on the first stage, when the first step's operands have been sent."""

    def exchange(self, step: Value, meanwhile: Callable[[], Result]) -> Result:
        """Works on what was sent, and calls `meanwhile` where threads would wait the longest."""

    def receive(self, step: Value, tile: ThreadTile, sent: Any) -> dict[Node, Share]:
        """A tile's results."""

    def drain(self, step: Value) -> None:
        """Waits until the block may exit, after operands were sent for a step that isn't taken."""

    def finish(self) -> None:
        """Called on each stage, after the last step."""


class _TileState(NamedTuple):
    """What a tile carries from one step to the next.

    Attributes:
        values, sent: What is known of the next step, whose first stage has its operands.
        late: What the last stage gave that is yet to be written.
        totals: The sums so far.
    """

    values: Values
    sent: Any
    late: list[Share]
    totals: list[Share]


class _Prepared(NamedTuple):
    """What a tile did while a stage was under way: for this step, and `ahead` for the next."""

    values: Values
    ahead: Values
    totals: list[Share]


def take_steps(
    loops: Sequence["TimeLoop"], stages: Sequence[Sequence[StageRunner]], active: Condition
) -> None:
    """Takes every step, with each loop's stages in turn. The loops take the same steps.

    `active` says whether the thread's warp has any tiles. If not, it only helps with the stages.
    """
    gpu, steps, pairs = (
        loops[0].gpu,
        loops[0].step_range.steps,
        list(zip(loops, stages, strict=True)),
    )

    def take_step(step: Value, states: list[list[_TileState]]) -> list[list[_TileState]]:
        for index in range(len(stages[0])):
            states = [
                loop.take_stage(own, index, step, state, active)
                for (loop, own), state in zip(pairs, states, strict=True)
            ]
        return states

    states = gpu.loop(steps, take_step, [loop.start(own[0], active) for loop, own in pairs])
    for (loop, own), state in zip(pairs, states, strict=True):
        loop.finish(state, active)
        own[0].drain(simt.int32(steps))
    for stage in stages[0]:
        stage.finish()


class TimeLoop:
    """One thread's loop, for one set of rows."""

    def __init__(
        self,
        gpu: Machine,
        timetable: Timetable,
        tiles: Sequence[ThreadTile],
        step_range: StepRange,
        memory: Memory,
        ring: Shared,
    ) -> None:
        self.gpu, self.timetable, self.step_range = gpu, timetable, step_range
        self.kernel = kernel = timetable.kernel
        self.threads = ThreadProgram.of_tiles(gpu, kernel, tiles, memory)
        read_ahead = set(ancestors(timetable.ahead))
        leads = {slot: int(slot.node in read_ahead) for slot in kernel.streamed}
        self.prefetcher = Prefetcher(gpu, ring, tiles, step_range, memory.read, leads)
        self.totals, self.late = slots(kernel.totals), timetable.due(len(kernel.stages))

    def start(self, first_stage: StageRunner, active: Condition) -> list[_TileState]:
        """Loads the carries, and sends the first step's operands."""

        def start(thread: ThreadProgram) -> _TileState:
            read = functools.partial(thread.read, row=self.step_range.row(thread.tile, 0))
            values = thread.compute(self.timetable.ahead, thread.load_carries(), read)
            late, totals = (list(map(zeros, each)) for each in (self.late, self.totals))
            return _TileState(
                *self._begin(first_stage, simt.int32(0), thread, values), late, totals
            )

        states = self._if_active(active, lambda: list(map(start, self.threads)))
        first_stage.begin()
        return states

    def finish(self, states: list[_TileState], active: Condition) -> None:
        """Stores what the last step left, the carries and the totals."""
        steps, totals = self.step_range.steps, []
        if active is False:
            return
        for thread, state in zip(self.threads, states, strict=True):
            totals.append(self._write(thread, steps - 1, self.late, state.late, state.totals))
            thread.store_carries([state.values[node] for node in nodes_of(self.kernel.carries)])
        ThreadProgram.store_totals(self.threads, self.totals, totals)
        if self.step_range.skips:
            fill = functools.partial(write_zeros_at_skipped_steps, self.threads, self.step_range)
            self.gpu.when(active, fill)

    def _if_active(self, active: Condition, for_tiles: Callable[[], list[Result]]) -> list[Result]:
        """In code of their own, the warps that have no tiles have no states either."""
        return [] if active is False else self.gpu.when(active, for_tiles)

    def _begin(
        self, stage: StageRunner, step: Value, thread: ThreadProgram, values: Values
    ) -> tuple[Values, Any]:
        """Sends the first stage its operands, from a step's carries and what was done ahead."""
        values = thread.compute(self.kernel.stages[0].operands, values)
        kept = nodes_of(self.kernel.carries) + self.timetable.still_needed(
            values, sent=1, written=0
        )
        return only(values, kept), stage.send(step, thread.tile, values)

    def take_stage(
        self,
        stages: Sequence[StageRunner],
        index: int,
        step: Value,
        states: list[_TileState],
        active: Condition,
    ) -> list[_TileState]:
        timetable, last = self.timetable, index == len(stages) - 1
        prepare = functools.partial(self._prepare, index, step, states)
        prepared = stages[index].exchange(step, lambda: self._if_active(active, prepare))
        known = [{**s.values, **p.values} for s, p in zip(states, prepared, strict=True)]

        def go_on(number: int) -> tuple[Values, Any, list[Share]]:
            thread = self.threads[number]
            received = stages[index].receive(step, thread.tile, states[number].sent)
            values = thread.compute(timetable.after(index), known[number] | received)
            if last:
                start = thread.next_carries(values) | dict(prepared[number].ahead)
                late = [thread.share(values, slot) for slot in self.late]
                return *self._begin(stages[0], step + 1, thread, start), late
            needed = timetable.still_needed(values, sent=index + 2, written=index + 1)
            new = only(values, (node for node in needed if node not in known[number]))
            return new, stages[index + 1].send(step, thread.tile, values), []

        taken = self._if_active(active, lambda: list(map(go_on, range(len(states)))))
        return [
            _TileState(values if last else {**old, **values}, sent, late, own.totals)
            for old, own, (values, sent, late) in zip(known, prepared, taken, strict=True)
        ]

    def _prepare(self, index: int, step: Value, states: list[_TileState]) -> list[_Prepared]:
        """The work while a stage is under way. Reads come first, and writes last."""
        timetable, prefetcher = self.timetable, self.prefetcher
        last = index == len(self.kernel.stages) - 1
        ahead = timetable.ahead if last else []
        if index == 0:
            prefetcher.wait()
        computed = []
        for number, (thread, state) in enumerate(zip(self.threads, states, strict=True)):
            read = functools.partial(prefetcher.read, step, number)
            now = thread.compute(timetable.during(index), state.values, read)
            computed.append((now, thread.compute(ahead, {}, read)))
        if last:
            prefetcher.refill(step)

        prepared, due = [], timetable.due(index)
        for thread, state, (now, early) in zip(self.threads, states, computed, strict=True):
            totals = state.totals
            if index == 0:
                totals = self._write(thread, step - 1, self.late, state.late, totals, step > 0)
            totals = self._write(thread, step, due, [now[slot.node] for slot in due], totals)
            needed = timetable.still_needed(now, sent=index + 1, written=index + 1)
            new = only(now, (node for node in needed if node not in state.values))
            kept = only(early, timetable.still_needed(early, sent=0, written=0))
            prepared.append(_Prepared(new, kept, totals))
        return prepared

    def _write(
        self,
        thread: ThreadProgram,
        step: Value | int,
        due: Sequence[Slot],
        shares: Sequence[Share],
        totals: list[Share],
        where: Value | bool = True,
    ) -> list[Share]:
        """Stores those of the slots that are results, and adds the others to their totals."""
        row, given = self.step_range.row(thread.tile, step), dict(zip(due, shares, strict=True))
        for slot in (slot for slot in due if slot not in self.totals):
            thread.write(slot, row, given[slot], where)
        return [
            accumulate(total, given[slot]) if slot in given else total
            for slot, total in zip(self.totals, totals, strict=True)
        ]


def write_zeros_at_skipped_steps(threads: Sequence[ThreadProgram], step_range: StepRange) -> None:
    def write(index: Value, _: None) -> None:
        for thread, slot in itertools.product(threads, slots(threads[0].kernel.results)):
            thread.write(slot, step_range.skipped_row(thread.tile, index), zeros(slot))

    threads[0].gpu.loop(step_range.length - step_range.steps, write, None)


def only(values: Values, nodes: Iterable[Node]) -> Values:
    """A pytree, though nodes can't be sorted."""
    return OrderedDict((node, values[node]) for node in nodes)
