"""The block schedule: one block has all the weights, and h never leaves its shared memory."""

from pallas_kernels.recurrence.codegen.exchange import Exchange, LocalExchange
from pallas_kernels.recurrence.codegen.thread_tile import Position
from pallas_kernels.recurrence.planning.config import Channel
from pallas_kernels.recurrence.schedules.block_group import BlockGroupSchedule
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.simt import Machine, Shared
from pallas_kernels.target import Target


class BlockSchedule(BlockGroupSchedule):
    name = "block"
    unhidden_share = 0.4

    @classmethod
    def group_sizes(cls, target: Target) -> range:
        return range(1, 2)

    def _exchange_nanoseconds(self, channel: Channel) -> float:
        return 0.0

    def _open_channel(
        self,
        gpu: Machine,
        channel: Channel,
        inboxes: Shared,
        buffers: int,
        position: Position,
        workspace: Workspace,
    ) -> Exchange:
        return LocalExchange(gpu, inboxes, channel.words, buffers)
