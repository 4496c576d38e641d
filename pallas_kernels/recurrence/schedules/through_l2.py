"""What the schedules share whose blocks exchange words through global memory, and so L2."""

from collections.abc import Sequence

from pallas_kernels.recurrence.codegen.exchange import Exchange, Inbox
from pallas_kernels.recurrence.planning.config import Channel, Config
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.block_group import BlockGroupSchedule
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.simt import Buffer, Global, Machine, Shared, Value, split_index
from pallas_kernels.simt.across_blocks import start_order
from pallas_kernels.target import Target


class L2Schedule(BlockGroupSchedule):
    """Nothing starts a group's blocks together, so they take their places in the order they start.

    The first row of the zeroed workspace counts them.
    """

    @classmethod
    def group_sizes(cls, target: Target) -> range:
        return range(2, target.free_sms + 1)

    def _regions(self) -> dict[str, int]:
        return super()._regions() | {"start_order": 1}

    def _block_index(self, gpu: Machine, workspace: Workspace) -> Value:
        return start_order(gpu, workspace.zeroed.at(0), self.memory["start_order"])

    def _price(self, kind: str, channel: Channel, words: int) -> float:
        """The time to bring each block so many words. All SMs share L2's bandwidth."""
        busy = costs.busy_share(self.config)
        counts = {"latency": 1, "word": words, "word on all SMs": words * busy}
        return costs.price(f"{kind} {'scatter' if channel.scatters else 'gather'}", counts)

    def _messages(self, channels: Sequence[Channel]) -> int:
        """How many the whole grid has under way in these channels."""
        config = self.config
        return sum(_depth(config) * config.block_groups * _inboxes(config, c) for c in channels)


def _depth(config: Config) -> int:
    """The sets of messages that a block group uses in rotation."""
    return 2 * config.row_sets


def _inboxes(config: Config, channel: Channel) -> int:
    """How many different ones a block group has. Peers that gather get the same words."""
    return config.blocks if channel.scatters else config.blocks // channel.peers


def earlier(channel: Channel, channels: Sequence[Channel]) -> Sequence[Channel]:
    return channels[: channels.index(channel)]


class L2Exchange(Exchange):
    """A row of `messages`, from `first_row` on, has what one inbox gets in one step.

    Attributes:
        circle: Which of the block group's sets of peers has this block.
    """

    def __init__(self, inbox: Inbox, messages: Buffer, first_row: int) -> None:
        gpu, config, position, channel, start, buffers = inbox
        super().__init__(gpu, start, channel.words, buffers)
        self.config, self.channel, self.position = config, channel, position
        self._messages, self._first_row = messages, first_row
        circles = config.blocks // channel.peers
        self.circle: Value | int = 0
        if circles > 1 and channel.scatters:
            self.circle, _ = split_index(position.rank, channel.peers)
        elif circles > 1:
            _, self.circle = split_index(position.rank, circles)

    def _outgoing(self, step: Value, to: Value | None, place: Shared, spread: int = 1) -> Global:
        """Where a word of an inbox goes, if each takes `spread` words of a row."""
        inbox = self.circle if to is None else self.circle * self.channel.peers + to
        start = self._messages.at(self._row(step, inbox), spread * place.index)
        return start + spread * place.offset

    def _incoming(self, step: Value, column: Value | int = 0) -> Global:
        inbox = self.position.rank if self.channel.scatters else self.circle
        return self._messages.at(self._row(step, inbox), column)

    def _row(self, step: Value, inbox: Value | int) -> Value:
        depth = _depth(self.config)
        buffer = depth * self.position.group + (step & depth - 1)
        return self._first_row + buffer * _inboxes(self.config, self.channel) + inbox
