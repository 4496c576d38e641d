"""What the schedules share whose blocks exchange words through global memory, and so L2."""

from pallas_kernels.recurrence.config import Channel, Config
from pallas_kernels.recurrence.exchange import Exchange
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.block_group import BlockGroupSchedule
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.recurrence.thread_tile import Position
from pallas_kernels.simt import Buffer, Global, Machine, Shared, Value
from pallas_kernels.simt.across_blocks import start_order
from pallas_kernels.target import Target


class L2Schedule(BlockGroupSchedule):
    """Nothing starts a group's blocks together, so they take their places in the order they start.

    The first row of the zeroed workspace counts them.
    """

    @classmethod
    def group_sizes(cls, target: Target) -> range:
        return range(2, target.sms + 1)

    def _regions(self) -> dict[str, int]:
        return super()._regions() | {"start_order": 1}

    def _block_index(self, gpu: Machine, workspace: Workspace) -> Value:
        return start_order(gpu, workspace.zeroed.at(0), self.memory["start_order"])

    def _price(self, channel: Channel, words: int) -> float:
        """The time to bring each block so many words. All SMs share L2's bandwidth."""
        busy = costs.busy_sms(self.config) / self.config.problem.target.sms
        counts = {"latency": 1, "word": words, "word on all SMs": words * busy}
        return costs.price(f"{self.name} {'scatter' if channel.scatters else 'gather'}", counts)

    def _rows_before(self, channel: Channel | None = None) -> int:
        """The rows of messages that earlier channels take, or that all do."""
        config = self.config
        earlier = config.channels[: config.channels.index(channel) if channel else None]
        return sum(2 * config.block_groups * (config.blocks if c.scatters else 1) for c in earlier)


class L2Exchange(Exchange):
    """A row of `messages`, from `first_row` on, has what one inbox gets in one step.

    Each block group has two sets of rows, used in turn. In an all-gather its blocks share one row.
    """

    def __init__(
        self,
        gpu: Machine,
        config: Config,
        channel: Channel,
        inboxes: Shared,
        buffers: int,
        position: Position,
        messages: Buffer,
        first_row: int,
    ) -> None:
        super().__init__(gpu, inboxes, channel.words, buffers)
        self.config, self.channel, self.position = config, channel, position
        self._messages, self._first_row = messages, first_row

    def _outgoing(self, step: Value, to: Value | None, place: Shared, spread: int = 1) -> Global:
        """Where a word of an inbox goes, if each takes `spread` words of a row."""
        return self._messages.at(self._row(step, to), spread * place.index) + spread * place.offset

    def _incoming(self, step: Value, column: Value | int = 0) -> Global:
        own = self.position.rank if self.channel.scatters else None
        return self._messages.at(self._row(step, own), column)

    def _row(self, step: Value, to: Value | None) -> Value:
        buffer = 2 * self.position.group + (step & 1)
        return self._first_row + (buffer if to is None else buffer * self.config.blocks + to)
