"""Each step's inputs, fetched several steps ahead.

A thread copies its own inputs into its own slots of a ring in shared memory, and is the only one to
read them, so no threads meet here.
"""

from collections.abc import Sequence

import jax.numpy as jnp

from pallas_kernels.recurrence.pairs import Pair
from pallas_kernels.recurrence.plan import Plan
from pallas_kernels.recurrence.seats import REAL, Seat, count_planes, pair_words, time_order
from pallas_kernels.simt import Buffer, Machine, Shared, SharedMemory, Value


class Stream:
    """Walks `[B, T, ...]` arrays in a sweep's order of time."""

    def __init__(
        self,
        gpu: Machine,
        plan: Plan,
        memory: SharedMemory,
        seats: Sequence[Seat],
        sources: Sequence[Buffer],
        flags: Buffer | None,
        descending: Sequence[bool],
    ) -> None:
        self.gpu, self.plan, self.seats, self.flags = gpu, plan, seats, flags
        self.steps = sources[0].shape[1]
        self.sources = [(source, count_planes(plan, source)) for source in sources]
        self.first, self.stride = time_order(seats[0], descending, self.steps)

        self.lanes = plan.seats + plan.seats % 2
        self.pass_words = plan.work.streamed_words * self.lanes
        self.ring = memory.reserve(plan.stages * plan.passes * self.pass_words)
        gpu.loop(plan.stages - 1, lambda step, _: self._fetch(step), None)

    def row(self, seat: Seat, step: Value) -> Value:
        """The row that holds a seat's `step`-th step."""
        return seat.batch_row * self.steps + self.first + step * self.stride

    def read(self, step: Value) -> list[tuple[Value, list[list[Pair]]]]:
        """For each seat, the step's flags and each source's planes. Call it once for each step."""
        self.gpu.wait_for_copies(self.plan.stages - 2)
        inputs = []
        for index, seat in enumerate(self.seats):
            slots = _Slots(self, step, index)
            planes = [
                [self._load(seat, slots, source) for _ in range(count)]
                for source, count in self.sources
            ]
            flags = jnp.int32(REAL)
            if self.flags is not None:
                [flags] = self.gpu.load(slots.take(1), where=seat.present)
            inputs.append((flags, planes))
        self._fetch(step + (self.plan.stages - 1))
        return inputs

    def _load(self, seat: Seat, slots: "_Slots", source: Buffer) -> Pair:
        words = pair_words(source)
        return self.gpu.unpack(self.gpu.load(slots.take(words), words, seat.present), source.dtype)

    def _fetch(self, step: Value) -> None:
        for index, seat in enumerate(self.seats):
            slots, row = _Slots(self, step, index), self.row(seat, step)
            wanted = seat.valid & (step < self.steps)
            for source, count in self.sources:
                words = pair_words(source)
                for plane in range(count):
                    address = seat.address(source, row, plane)
                    self.gpu.copy_async(slots.take(words), address, words, wanted)
            if self.flags is not None:
                self.gpu.copy_async(slots.take(1), self.flags.at(row, seat.direction), 1, wanted)
        self.gpu.commit_copies()


class _Slots:
    """Hands out one thread's slots for one pass of one step, in order."""

    def __init__(self, stream: Stream, step: Value, index: int) -> None:
        plan, self.stream = stream.plan, stream
        stage = (step & (plan.stages - 1)) * (plan.passes * stream.pass_words)
        self.next = stream.ring + stage + index * stream.pass_words

    def take(self, words: int) -> Shared:
        slot = self.next + words * self.stream.gpu.thread
        self.next += words * self.stream.lanes
        return slot
