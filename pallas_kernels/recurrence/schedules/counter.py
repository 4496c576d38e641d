"""The counter schedule: blocks write their messages to L2, pass a grid barrier, and read them.

That takes three trips to L2 in a row, but moves the fewest bytes, so it suits large messages.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.config import Channel
from pallas_kernels.recurrence.exchange import Exchange
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.recurrence.schedules.through_l2 import L2Exchange, L2Schedule
from pallas_kernels.recurrence.thread_tile import Position
from pallas_kernels.simt import WARP, Global, Machine, Shared, Value
from pallas_kernels.target import Feature

_COPIES_A_GROUP = 4  # of one thread. Without asynchronous copies, each holds four registers.


class CounterSchedule(L2Schedule):
    name = "counter"

    def _exchange_nanoseconds(self, channel: Channel) -> float:
        return self._price(channel, channel.words)

    def _regions(self) -> dict[str, int]:
        return super()._regions() | {"barriers": 2 * len(self.config.channels)}

    def _workspace(self) -> Workspace:
        """The messages, and counters that each have a cache line."""
        config, words = self.config, max(channel.words for channel in self.config.channels)
        counters = 1 + config.block_groups * len(config.channels)
        return Workspace(
            undefined=jax.ShapeDtypeStruct((self._rows_before(), words), jnp.int32),
            zeroed=jax.ShapeDtypeStruct((counters, WARP), jnp.int32),
        )

    def _open_channel(
        self,
        gpu: Machine,
        channel: Channel,
        inboxes: Shared,
        buffers: int,
        position: Position,
        workspace: Workspace,
    ) -> Exchange:
        config, index = self.config, self.config.channels.index(channel)
        counter = workspace.zeroed.at(1 + index * config.block_groups + position.group)
        rows = workspace.undefined, self._rows_before(channel)
        arguments = gpu, config, channel, inboxes, buffers, position, *rows
        if gpu.target.has(Feature.BULK_COPY):
            barrier = self.memory["barriers"] + 2 * index
            return BulkCounterExchange(*arguments, counter=counter, barrier=barrier)
        return CounterExchange(*arguments, counter=counter)


class CounterExchange(L2Exchange):
    """One elected thread waits at the block group's counter. Then all threads copy the inbox."""

    def __init__(self, *arguments: Any, counter: Global) -> None:
        super().__init__(*arguments)
        self.counter, self.elected = counter, self.gpu.thread == self.config.threads - 1

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        self.gpu.store(self._outgoing(step, to, place), words)

    def send(self, step: Value) -> None:
        gpu = self.gpu
        gpu.sync_block()
        gpu.arrive(self.counter, self.elected)
        gpu.wait_for_count(self.counter, (step + 1) * self.config.blocks, self.elected)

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

    def __init__(self, *arguments: Any, counter: Global, barrier: Shared) -> None:
        super().__init__(*arguments, counter=counter)
        self.barrier = barrier
        self.gpu.init_barrier(barrier, self.elected)

    def send(self, step: Value) -> None:
        super().send(step)
        self.gpu.expect_tx(self.barrier, self.words, self.elected)
        source = self._incoming(step)
        self.gpu.bulk_copy(self._buffer(step), source, self.words, self.barrier, self.elected)

    def receive(self, step: Value) -> None:
        """The copy is under way."""

    def inbox(self, step: Value) -> Shared:
        self.gpu.wait(self.barrier, step)
        return self._buffer(step)
