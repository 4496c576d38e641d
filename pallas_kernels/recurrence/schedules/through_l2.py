"""What the schedules share whose blocks exchange messages through global memory, and so L2."""

from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.exchange import Exchange
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.recurrence.schedules.tensor_core import TensorCoreSchedule
from pallas_kernels.recurrence.thread_tile import Position
from pallas_kernels.simt import Buffer, Global, Machine, Shared, Value
from pallas_kernels.simt.across_blocks import start_order
from pallas_kernels.target import Target


class L2Schedule(TensorCoreSchedule):
    """Nothing starts a group's blocks together, so they take their places in the order they start.

    The first row of the zeroed workspace counts them.
    """

    @classmethod
    def group_sizes(cls, target: Target) -> range:
        return range(2, target.sms + 1)

    def _regions(self) -> dict[str, int]:
        return super()._regions() | {"start_order": 1}

    def block_index(self, gpu: Machine, workspace: Workspace) -> Value:
        return start_order(gpu, workspace.zeroed.at(0), self.memory["start_order"])

    def _price(self, words: int) -> float:
        """The time to bring each block so many words. All SMs share L2's bandwidth."""
        config = self.config
        busy = costs.busy_sms(config) / config.problem.target.sms
        counts = {"latency": 1, "word": words, "word on all SMs": words * busy}
        return costs.price(
            f"{self.name} {'backward' if config.problem.backward else 'forward'}", counts
        )

    @property
    def _message_rows(self) -> int:
        config = self.config
        return 2 * config.block_groups * (config.blocks if config.reduce_scatters else 1)


class L2Exchange(Exchange):
    """A row of `messages`, from `first_row` on, has what one inbox gets in one step.

    Each block group has two sets of rows, used in turn. In an all-gather its blocks share one row.
    """

    def __init__(
        self,
        gpu: Machine,
        config: Config,
        position: Position,
        inbox: Shared,
        messages: Buffer,
        first_row: int = 0,
    ) -> None:
        self.gpu, self.config, self.position = gpu, config, position
        self._inbox, self._messages, self._first_row = inbox, messages, first_row

    def inbox(self, step: Value) -> Shared:
        return self._inbox

    def _outgoing(self, step: Value, to: Value | None, place: Shared) -> Global:
        """Where a word of this block's message goes. A row may take several words for each."""
        config = self.config
        spread = self._messages.shape[-1] // config.exchanged_words
        column = self.position.rank * (config.exchanged_words // config.blocks) + place.index
        return self._messages.at(self._row(step, to), spread * column) + spread * place.offset

    def _incoming(self, step: Value, column: Value | int = 0) -> Global:
        own = self.position.rank if self.config.reduce_scatters else None
        return self._messages.at(self._row(step, own), column)

    def _row(self, step: Value, to: Value | None) -> Value:
        buffer = 2 * self.position.group + (step & 1)
        return self._first_row + (buffer if to is None else buffer * self.config.blocks + to)
