"""The cluster schedule: threads write straight into the shared memory of their cluster's blocks."""

from collections.abc import Sequence

from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.exchange import Exchange
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.recurrence.schedules.tensor_core import TensorCoreSchedule
from pallas_kernels.recurrence.thread_tile import Position
from pallas_kernels.simt import Grid, Machine, Shared, Value
from pallas_kernels.target import Target


class ClusterSchedule(TensorCoreSchedule):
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

    def _exchange_nanoseconds(self) -> float:
        config = self.config
        stores = config.blocks * config.rows_per_thread
        if config.problem.backward:
            stores = costs.result_tiles(config)
        return costs.price(
            self.name, {"latency": 1, "store": stores, "word": config.exchanged_words}
        )

    def _regions(self) -> dict[str, int]:
        # Backward, operands need two buffers although they stay in the block: no barrier stops a
        # warp whose sums are all for other blocks from reading them while the next are written.
        config = self.config
        return super()._regions() | {
            "operands": 2 * config.operand_words,
            "partials": (2 if config.problem.backward else 1) * config.partial_words,
            "barriers": 4,
        }

    def _open_exchange(
        self, gpu: Machine, region: str, position: Position, workspace: Workspace
    ) -> Exchange:
        memory = self.memory
        return ClusterExchange(gpu, self.config, position, memory[region], memory["barriers"])


class ClusterExchange(Exchange):
    """Each of a block's two inboxes has a barrier, which counts the words that arrive."""

    def __init__(
        self, gpu: Machine, config: Config, position: Position, inboxes: Shared, barriers: Shared
    ) -> None:
        self.gpu, self.config, self.words = gpu, config, config.exchanged_words
        self.inboxes, self.barriers = inboxes, barriers
        self.message = position.rank * (self.words // config.blocks)
        gpu.init_barrier(barriers + 2 * gpu.thread, gpu.thread < 2)
        gpu.sync_cluster()

    def _buffer(self, step: Value) -> tuple[Shared, Shared]:
        return self.inboxes + (step & 1) * self.words, self.barriers + (step & 1) * 2

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        inbox, barrier = self._buffer(step)
        for peer in range(self.config.blocks) if to is None else [to]:
            self.gpu.st_async(peer, inbox + self.message + place, words, barrier)

    def send(self, step: Value) -> None:
        elected = self.gpu.thread == self.config.threads - 1
        self.gpu.expect_tx(self._buffer(step)[1], self.words, elected)

    def inbox(self, step: Value) -> Shared:
        inbox, barrier = self._buffer(step)
        self.gpu.wait(barrier, step >> 1)
        return inbox

    def close(self, step: Value) -> None:
        if self.config.all_gathers:
            self.send(step)
            self.inbox(step)
        self.gpu.sync_cluster()
