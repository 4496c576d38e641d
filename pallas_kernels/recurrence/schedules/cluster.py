"""The cluster schedule: threads write straight into the shared memory of their cluster's blocks."""

import functools
from collections.abc import Sequence

from pallas_kernels.recurrence.codegen.exchange import Exchange, Inbox, InboxBarriers
from pallas_kernels.recurrence.codegen.stage import Exchanges
from pallas_kernels.recurrence.planning.config import Channel, Config, StageTiling
from pallas_kernels.recurrence.planning.problem import ceil_div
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
        return clusters_at_once(self.config.problem.target, self.config.blocks)

    def _exchange_nanoseconds(self, channel: Channel) -> float:
        return cluster_nanoseconds(self.config, channel)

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
        init_cluster_barriers(gpu, self.memory["barriers"], len(self.config.channels))

    def _open_channel(self, inbox: Inbox, workspace: Workspace) -> Exchange:
        barriers = self.memory["barriers"] + 4 * self.config.channels.index(inbox.channel)
        return ClusterExchange(inbox, barriers)

    def _close(self, gpu: Machine) -> None:
        gpu.sync_cluster()


def clusters_at_once(target: Target, blocks: int) -> int:
    """About how many can run with an SM to each block."""
    if blocks == 2:
        return target.sms // 2
    # A cluster lies within one group of SMs, and about a tenth of the SMs are left over.
    whole, rest = divmod(target.sms * 10 // 11, target.max_cluster)
    return max(1, whole * (target.max_cluster // blocks) + rest // blocks)


def cluster_nanoseconds(config: Config, channel: Channel) -> float:
    stage = config.stage_of(channel)
    slices = sum(len(each.product.inner) for each in stage.gathering)
    stores = (channel.peers * slices + 2 * channel.has_reductions) * config.rows_per_thread
    if channel.scatters:
        stores = sum(map(costs.result_tiles, stage.scattering))
        stores += sum(
            each.scatters * ceil_div(each.words, 2 * config.threads) for each in stage.folds
        )
    counts = {"latency": 1, "block": channel.peers, "store": stores, "word": channel.words}
    return costs.price("cluster", counts)


def init_cluster_barriers(gpu: Machine, barriers: Shared, channels: int) -> None:
    """Each `ClusterExchange` takes four words."""
    gpu.init_barrier(barriers + 2 * gpu.thread, gpu.thread < 2 * channels)
    gpu.sync_cluster()


class ClusterExchange(Exchange):
    """Each of a block's two inboxes has a barrier, which counts the words that arrive."""

    def __init__(self, inbox: Inbox, barriers: Shared) -> None:
        gpu, config, _, channel, start, _ = inbox
        super().__init__(gpu, start, channel.words, buffers=2)
        self.blocks, self.barriers = channel.peers, InboxBarriers(gpu, barriers)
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
