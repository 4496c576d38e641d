"""The block schedule: one block has all the weights, and h never leaves its shared memory."""

from pallas_kernels.recurrence.exchange import Exchange, LocalExchange
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.recurrence.schedules.tensor_core import TensorCoreSchedule
from pallas_kernels.recurrence.thread_tile import Position
from pallas_kernels.simt import Machine
from pallas_kernels.target import Target


class BlockSchedule(TensorCoreSchedule):
    name = "block"
    unhidden_share = 0.4

    @classmethod
    def group_sizes(cls, target: Target) -> range:
        return range(1, 2)

    def _exchange_nanoseconds(self) -> float:
        return 0.0

    def _open_exchange(
        self, gpu: Machine, region: str, position: Position, workspace: Workspace
    ) -> Exchange:
        return LocalExchange(gpu, self.memory[region], self.config.exchanged_words)
