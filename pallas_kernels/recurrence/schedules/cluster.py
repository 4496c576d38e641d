"""The cluster schedule: threads write straight into the shared memory of their cluster's blocks."""

import functools
from collections.abc import Sequence

from pallas_kernels.recurrence.codegen.exchange import Exchange, InboxBarriers
from pallas_kernels.recurrence.codegen.stage import Exchanges
from pallas_kernels.recurrence.codegen.thread_tile import Position
from pallas_kernels.recurrence.planning.config import Channel, Config, StageTiling
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.block_group import BlockGroupSchedule
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.simt import Grid, Machine, Shared, Value
from pallas_kernels.target import Target


class ClusterSchedule(BlockGroupSchedule):
    name = "cluster"

    @classmethod
    def group_sizes(cls, target: Target) -> range:
        return range(2, target.max_cluster + 1)

    @property
    def grid(self) -> Grid:
        return self._grid(self.memory.words, cluster=self.config.blocks)

    def _groups_at_once(self) -> int:
        blocks, target = self.config.blocks, self.config.problem.target
        if blocks == 2:
            return super()._groups_at_once()
        # A cluster lies within one group of SMs, and about a tenth of the SMs are left over.
        whole, rest = divmod(target.sms * 10 // 11, target.max_cluster)
        return max(1, whole * (target.max_cluster // blocks) + rest // blocks)

    def _exchange_nanoseconds(self, channel: Channel) -> float:
        config = self.config
        [stage] = [each for each in config.stages if channel in (each.gathered, each.scattered)]
        slices = sum(len(each.product.inner) for each in stage.gathering)
        stores = (config.blocks * slices + 2 * channel.has_reductions) * config.rows_per_thread
        if channel.scatters:
            stores = sum(map(costs.result_tiles, stage.scattering))
        counts = {"latency": 1, "block": config.blocks, "store": stores, "word": channel.words}
        return costs.price(self.name, counts)

    def _buffers(self, stage: StageTiling) -> Exchanges:
        # No barrier stops a warp whose sums are all for other blocks from reading its operands
        # while the next are written. Nor a thread that has no operands from reading its partial
        # sums.
        widths = [width for each in stage.gathering for width in each.product.inner]
        all_send = self.config.tiles(max(widths, default=0)) == self.config.unit_tiles
        return Exchanges(2, 2, 1 if all_send else 2, 2)

    def _regions(self) -> dict[str, int]:
        return super()._regions() | {"barriers": 4 * len(self.config.channels)}

    def _prepare_channels(self, gpu: Machine) -> None:
        count = 2 * len(self.config.channels)
        gpu.init_barrier(self.memory["barriers"] + 2 * gpu.thread, gpu.thread < count)
        gpu.sync_cluster()

    def _open_channel(
        self,
        gpu: Machine,
        channel: Channel,
        inboxes: Shared,
        buffers: int,
        position: Position,
        workspace: Workspace,
    ) -> Exchange:
        barriers = self.memory["barriers"] + 4 * self.config.channels.index(channel)
        return ClusterExchange(gpu, self.config, channel, inboxes, barriers)

    def _close(self, gpu: Machine) -> None:
        gpu.sync_cluster()


class ClusterExchange(Exchange):
    """Each of a block's two inboxes has a barrier, which counts the words that arrive."""

    def __init__(
        self, gpu: Machine, config: Config, channel: Channel, inboxes: Shared, barriers: Shared
    ) -> None:
        super().__init__(gpu, inboxes, channel.words, buffers=2)
        self.blocks, self.barriers = config.blocks, InboxBarriers(gpu, barriers)
        # It must be a thread that can't run ahead: one that multiplies, or else one that reduces.
        self.elected = gpu.thread == (config.threads - 1 if channel.has_products else 0)

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        target, barrier = self._buffer(step) + place, self.barriers.of(step)
        for peer in range(self.blocks) if to is None else [to]:
            self.gpu.st_async(peer, target, words, barrier)

    def post_from_eight(
        self, step: Value, lane: Value, place: Shared, words: Sequence[Value]
    ) -> None:
        for first in range(0, self.blocks, 8):
            post = functools.partial(self.post, step, lane + first, place, words)
            self.gpu.when(first + 8 <= self.blocks or lane < self.blocks - first, post)

    def send(self, step: Value) -> None:
        self.gpu.expect_tx(self.barriers.of(step), self.words, self.elected)

    def inbox(self, step: Value) -> Shared:
        self.barriers.wait(step)
        return self._buffer(step)

    def drain(self, step: Value) -> None:
        self.gpu.sync_block()
        self.send(step)
        self.inbox(step)
