"""Ping-pong scheduling: two sets of rows take turns in a block group, and hide each other's waits.

While the threads multiply one set's operands, the other's reach L2. While they do the first set's
elementwise work, the other's are copied into the inbox. The stages and their exchanges know nothing
of this: they see twice as many steps, here called *beats*.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.arithmetic import Share
from pallas_kernels.recurrence.codegen.exchange import Exchange
from pallas_kernels.recurrence.codegen.stage import Result, SharedStage
from pallas_kernels.recurrence.codegen.thread_tile import ThreadTile
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.simt import Machine, Value


def ping_pong(gpu: Machine, stages: Sequence[SharedStage]) -> list[list["PingPongStage"]]:
    """Each set's stages. All their products must gather."""
    gathered = [stage.exchanges.gathered for stage in stages]
    after_second = [*((each, -1) for each in gathered[1:]), (gathered[0], 1)]
    return [
        [PingPongStage(gpu, stage, 0, own, 1) for stage, own in zip(stages, gathered, strict=True)],
        [
            PingPongStage(gpu, stage, 1, *after)
            for stage, after in zip(stages, after_second, strict=True)
        ],
    ]


@dataclasses.dataclass(frozen=True)
class PingPongStage:
    """A `StageRunner` for one set of rows.

    Attributes:
        number: 0 for the first set, and 1 for the second.
        waiting, lead: The exchange to which the other set has just posted its operands, and by how
            many beats those are ahead.
    """

    gpu: Machine
    stage: SharedStage
    number: int
    waiting: Exchange
    lead: int

    def send(self, step: Value, tile: ThreadTile, values: Mapping[Node, Share]) -> list[Share]:
        return self.stage.send(self._beat(step), tile, values)

    def begin(self) -> None:
        if self.number == 0:
            gathered = self.stage.exchanges.gathered
            for call in (gathered.send, gathered.meet, gathered.fetch):
                call(simt.int32(0))

    def exchange(self, step: Value, meanwhile: Callable[[], Result]) -> Result:
        beat, (gathered, *_, scattered) = self._beat(step), self.stage.exchanges
        self.waiting.send(beat + self.lead)
        before = None if scattered else meanwhile()
        gathered.receive(beat)
        self.stage.multiply(beat)
        self.waiting.meet(beat + self.lead)
        self.gpu.sync_block()  # the partial sums are written, and the operands' inbox is free
        self.waiting.fetch(beat + self.lead)
        if not scattered:
            return cast(Result, before)
        scattered.send(beat)
        after = meanwhile()
        scattered.receive(beat)
        return after

    def receive(self, step: Value, tile: ThreadTile, sent: list[Share]) -> dict[Node, Share]:
        return self.stage.receive(self._beat(step), tile, sent)

    def drain(self, step: Value) -> None:
        if self.number == 0:
            self.stage.exchanges.gathered.inbox(self._beat(step))

    def finish(self) -> None:
        self.stage.finish()

    def _beat(self, step: Value) -> Value:
        return 2 * step + self.number
