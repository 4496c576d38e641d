"""The counter schedule: blocks write their messages to L2, pass a grid barrier, and read them.

That takes three trips to L2 in a row, but moves the fewest bytes, so it suits large messages.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.codegen.exchange import Exchange, Inbox, InboxBarriers
from pallas_kernels.recurrence.planning.config import Channel
from pallas_kernels.recurrence.planning.matmul_tiling import Pieces
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.recurrence.schedules.through_l2 import L2Exchange, L2Schedule, earlier
from pallas_kernels.simt import WARP, Buffer, Shared, Value
from pallas_kernels.target import Feature

_COPIES_A_GROUP = 4  # of one thread. Without asynchronous copies, each holds four registers.


class CounterSchedule(L2Schedule):
    name = "counter"

    @classmethod
    def _least_latency(cls) -> float:
        return min(costs.price(f"counter {way}", {"latency": 1}) for way in ("gather", "scatter"))

    @property
    def _counted(self) -> Sequence[Channel]:
        """The channels that have counters."""
        return self.config.channels

    def _exchange_nanoseconds(self, channel: Channel) -> float:
        return self._price("counter", channel, channel.words)

    def _regions(self) -> dict[str, int]:
        pieces = (self.config.stage_of(channel).pieces for channel in self._counted)
        barriers = {f"barriers {i}": 4 * (x.held if x else 1) for i, x in enumerate(pieces)}
        return super()._regions() | barriers

    def _channel_workspace(self) -> Workspace:
        """The messages, and counters that each have a cache line."""
        words = max([1, *(channel.words for channel in self._counted)])
        return Workspace(
            undefined=jax.ShapeDtypeStruct(
                (max(1, self._messages(self._counted)), words), jnp.int32
            ),
            zeroed=jax.ShapeDtypeStruct((1 + self._counters(self._counted), WARP), jnp.int32),
        )

    def _counters(self, channels: Sequence[Channel]) -> int:
        """Each set of peers has one."""
        config = self.config
        return sum(config.block_groups * config.blocks // channel.peers for channel in channels)

    def _open_channel(self, inbox: Inbox, workspace: Workspace) -> Exchange:
        before = earlier(inbox.channel, self._counted)
        arguments = inbox, workspace.undefined, self._messages(before)
        counters = workspace.zeroed, 1 + self._counters(before)
        barriers = self.memory[f"barriers {len(before)}"]
        if pieces := self.config.stage_of(inbox.channel).pieces:
            return PiecewiseExchange(pieces, *arguments, counters=counters, barriers=barriers)
        if inbox.gpu.target.has(Feature.BULK_COPY):
            return BulkCounterExchange(*arguments, counters=counters, barriers=barriers)
        return CounterExchange(*arguments, counters=counters)


class CounterExchange(L2Exchange):
    """One elected thread waits at the peers' counter. Then all threads copy the inbox."""

    def __init__(self, *arguments: Any, counters: tuple[Buffer, int]) -> None:
        """`counters` is an array with a row for each, and the first row of this channel's."""
        super().__init__(*arguments)
        (array, first), circles = counters, self.config.blocks // self.channel.peers
        self.counter = array.at(first + self.position.group * circles + self.circle)
        # Both stall for a trip to L2. In turns, each has its stall while the other multiplies.
        self.sender = self.gpu.thread == self.config.threads - 1
        self.elected = self.sender if self.config.row_sets == 1 else self.gpu.thread == 0

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        self.gpu.store(self._outgoing(step, to, place), words)

    def send(self, step: Value) -> None:
        self.gpu.sync_block()
        self.gpu.arrive(self.counter, self.sender)

    def meet(self, step: Value) -> None:
        self.gpu.wait_for_count(self.counter, (step + 1) * self.channel.peers, self.elected)

    def receive(self, step: Value) -> None:
        gpu, words, stride = self.gpu, self.words, 4 * self.config.threads
        gpu.sync_block()
        target, source = self._buffer(step) + 4 * gpu.thread, self._incoming(step, 4 * gpu.thread)
        starts = range(0, words, stride)
        for first in range(0, len(starts), _COPIES_A_GROUP):
            for start in starts[first : first + _COPIES_A_GROUP]:
                inside = start + stride <= words or 4 * gpu.thread < words - start
                gpu.copy_async(target + start, source + start, 4, inside)
            gpu.commit_copies()
        gpu.wait_for_copies(0)
        gpu.sync_block()


class BulkCounterExchange(CounterExchange):
    """The elected thread copies the inbox too, with one instruction, which saves two barriers."""

    def __init__(self, *arguments: Any, counters: tuple[Buffer, int], barriers: Shared) -> None:
        super().__init__(*arguments, counters=counters)
        self.barriers = InboxBarriers(self.gpu, barriers)
        for step in (0, 1):
            self.gpu.init_barrier(barriers + 2 * step, self.elected)

    def fetch(self, step: Value) -> None:
        source, barrier = self._incoming(step), self.barriers.of(step)
        self.gpu.fence_bulk_copies(self.elected)
        self.gpu.expect_tx(barrier, self.words, self.elected)
        self.gpu.bulk_copy(self._buffer(step), source, self.words, barrier, self.elected)

    def receive(self, step: Value) -> None:
        """The copy is under way."""

    def inbox(self, step: Value) -> Shared:
        self.barriers.wait(step)
        return self._buffer(step)


class PiecewiseExchange(CounterExchange):
    """The elected thread copies the message piece by piece, into a ring of slots.

    Each slot has two barriers. One tells that it is full, and the other that every warp is done
    with it. The elected thread lags a piece behind in refilling, so that it seldom has to wait.
    """

    def __init__(
        self, pieces: Pieces, *arguments: Any, counters: tuple[Buffer, int], barriers: Shared
    ) -> None:
        super().__init__(*arguments, counters=counters)
        self._pieces, self._count, self._held = pieces, len(pieces.steps), pieces.held
        self._full, self._empty = barriers, barriers + 2 * pieces.held
        for slot in range(pieces.held):
            self.gpu.init_barrier(self._full + 2 * slot, self.elected)
            self.gpu.init_barrier(
                self._empty + 2 * slot, self.elected, pieces.tiling.threads // WARP
            )

    def fetch(self, step: Value) -> None:
        def start() -> None:
            self.gpu.fence_bulk_copies(self.elected)
            for number in range(self._held):
                self._copy(step, number)

        self._in_elected_warp(start)

    def receive(self, step: Value) -> None:
        """The first copies are under way."""

    def pieces(self, step: Value) -> Iterator[Shared]:
        gpu, refilled = self.gpu, range(self._count - self._held)
        for number in range(self._count):
            self._wait(self._full, step, number, self._count)
            yield self._slot(number)
            if number in refilled:
                first_lane = gpu.thread & WARP - 1 == 0
                gpu.expect_tx(self._empty + 2 * (number % self._held), 0, first_lane)
            if number - 1 in refilled:
                self._in_elected_warp(functools.partial(self._refill, step, number - 1))

    def _refill(self, step: Value, number: int) -> None:
        self._wait(self._empty, step, number, self._count - self._held)
        self._copy(step, number + self._held)

    def _in_elected_warp(self, work: Callable[[], None]) -> None:
        self.gpu.when(self.gpu.thread >= self.config.threads - WARP, work)

    def _wait(self, barriers: Shared, step: Value, number: int, count: int) -> None:
        """Waits at a piece's barrier. The first `count` pieces of each step pass through these."""
        turn, slot = divmod(number, self._held)
        phase = step * len(range(slot, count, self._held)) + turn
        self.gpu.wait(barriers + 2 * slot, phase)

    def _slot(self, number: int) -> Shared:
        return self.inboxes + number % self._held * self._pieces.slot_words

    def _copy(self, step: Value, number: int) -> None:
        pieces, tiling, steps = self._pieces, self._pieces.tiling, self._pieces.steps[number]
        barrier, words = self._full + 2 * (number % self._held), pieces.part_words(len(steps))
        self.gpu.expect_tx(barrier, tiling.split_k * words, self.elected)
        for split in range(tiling.split_k):
            source = self._incoming(step) + pieces.part_words(
                split * tiling.warp_inner_steps + steps[0]
            )
            target = self._slot(number) + split * pieces.slot_words // tiling.split_k
            self.gpu.bulk_copy(target, source, words, barrier, self.elected)
