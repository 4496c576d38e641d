"""The block schedule: one block has all the weights, and h never leaves its shared memory."""

from pallas_kernels.recurrence.codegen.exchange import Exchange, Inbox, LocalExchange
from pallas_kernels.recurrence.planning.config import Channel
from pallas_kernels.recurrence.schedules.block_group import BlockGroupSchedule
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.target import Target


class BlockSchedule(BlockGroupSchedule):
    name = "block"
    unhidden_share = 0.4

    @classmethod
    def group_sizes(cls, target: Target) -> range:
        return range(1, 2)

    def _exchange_nanoseconds(self, channel: Channel) -> float:
        return 0.0

    def _open_channel(self, inbox: Inbox, workspace: Workspace) -> Exchange:
        return LocalExchange(inbox.gpu, inbox.start, inbox.channel.words, inbox.buffers)
