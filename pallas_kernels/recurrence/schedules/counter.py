"""The counter schedule: blocks write their messages to L2, pass a grid barrier, and read them.

That takes three trips to L2 in a row, but moves the fewest bytes, so it suits large messages.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.exchange import Exchange
from pallas_kernels.recurrence.problem import ceil_div
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.recurrence.schedules.through_l2 import L2Exchange, L2Schedule
from pallas_kernels.recurrence.thread_tile import Position
from pallas_kernels.simt import WARP, Machine, Shared, Value
from pallas_kernels.target import Feature

_COPIES_A_GROUP = 4  # of one thread. Without asynchronous copies, each holds four registers.


class CounterSchedule(L2Schedule):
    name = "counter"

    def _exchange_nanoseconds(self) -> float:
        return self._price(self.config.exchanged_words)

    def _regions(self) -> dict[str, int]:
        return super()._regions() | {"barrier": 2}

    def _workspace(self) -> Workspace:
        """The messages, and counters that each have a cache line."""
        config = self.config
        return Workspace(
            undefined=jax.ShapeDtypeStruct((self._message_rows, config.exchanged_words), jnp.int32),
            zeroed=jax.ShapeDtypeStruct((1 + config.block_groups, WARP), jnp.int32),
        )

    def _open_exchange(
        self, gpu: Machine, region: str, position: Position, workspace: Workspace
    ) -> Exchange:
        arguments = gpu, self.config, position, self.memory[region], workspace
        if gpu.target.has(Feature.BULK_COPY):
            return BulkCounterExchange(*arguments, self.memory["barrier"])
        return CounterExchange(*arguments)


class CounterExchange(L2Exchange):
    """One elected thread waits at the block group's counter. Then all threads copy the inbox."""

    def __init__(
        self, gpu: Machine, config: Config, position: Position, inbox: Shared, workspace: Workspace
    ) -> None:
        super().__init__(gpu, config, position, inbox, workspace.undefined)
        self.counter = workspace.zeroed.at(1 + position.group)
        self.elected = gpu.thread == config.threads - 1

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        self.gpu.store(self._outgoing(step, to, place), words)

    def send(self, step: Value) -> None:
        gpu = self.gpu
        gpu.sync_block()
        gpu.arrive(self.counter, self.elected)
        gpu.wait_for_count(self.counter, (step + 1) * self.config.blocks, self.elected)

    def receive(self, step: Value) -> None:
        gpu, words, stride = self.gpu, self.config.exchanged_words, 4 * self.config.threads
        gpu.sync_block()
        target, source = self._inbox + 4 * gpu.thread, self._incoming(step, 4 * gpu.thread)
        for first in range(0, ceil_div(words, stride), _COPIES_A_GROUP):
            for start in range(0, words, stride)[first : first + _COPIES_A_GROUP]:
                inside = start + stride <= words or 4 * gpu.thread < words - start
                gpu.copy_async(target + start, source + start, 4, inside)
            gpu.commit_copies()
        gpu.wait_for_copies(0)
        gpu.sync_block()


class BulkCounterExchange(CounterExchange):
    """The elected thread copies the inbox too, with one instruction, which saves two barriers."""

    def __init__(
        self,
        gpu: Machine,
        config: Config,
        position: Position,
        inbox: Shared,
        workspace: Workspace,
        barrier: Shared,
    ) -> None:
        super().__init__(gpu, config, position, inbox, workspace)
        self.barrier = barrier
        gpu.init_barrier(barrier, self.elected)

    def send(self, step: Value) -> None:
        super().send(step)
        words = self.config.exchanged_words
        self.gpu.expect_tx(self.barrier, words, self.elected)
        self.gpu.bulk_copy(self._inbox, self._incoming(step), words, self.barrier, self.elected)

    def receive(self, step: Value) -> None:
        """The copy is under way."""

    def inbox(self, step: Value) -> Shared:
        self.gpu.wait(self.barrier, step)
        return self._inbox
