"""The recurrent product for one or two units, where one thread has a whole row and meets no one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pallas_kernels.recurrence.pairs import Pair, total
from pallas_kernels.recurrence.plan import Plan
from pallas_kernels.recurrence.seats import Position, Seat
from pallas_kernels.simt import Buffer, Machine, Value

Result = TypeVar("Result")


class ThreadProduct:
    """Has the methods of `TensorCoreProduct`. What is sent stays in the sender's registers."""

    def __init__(self, gpu: Machine, plan: Plan, weights: Buffer, position: Position) -> None:
        self.work = work = plan.work
        pairs = [
            gpu.load(weights.at(position.direction, 2 * index), work.pair_words)
            for index in range(2 * work.gates)
        ]
        pairs = [gpu.unpack(words, work.dtype) for words in pairs]
        self.weights = pairs[: work.gates], pairs[work.gates :]  # from unit, gate, to unit

    def send(self, step: Value, seat: Seat, planes: Sequence[Pair]) -> Any:
        return [list(pair) for pair in planes]

    def multiply(self, step: Value, meanwhile: Callable[[], Result]) -> Result:
        return meanwhile()

    def receive(self, step: Value, seat: Seat, sent: Any) -> list[Pair]:
        weights, units, gates = self.weights, range(self.work.hidden), range(self.work.gates)
        if self.work.backward:
            terms = [[sent[g][j] * weights[i][g][j] for g in gates for j in units] for i in (0, 1)]
            return [[total(terms[0]), total(terms[1])]]
        return [
            [total([sent[0][i] * weights[i][g][j] for i in units]) for j in (0, 1)] for g in gates
        ]

    def close(self, step: Value) -> None:
        """Nothing is in flight."""
