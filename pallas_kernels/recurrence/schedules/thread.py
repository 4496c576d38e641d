"""The thread schedule, for one or two units: a thread has a whole row, and waits for no other."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.pairs import Pair, total
from pallas_kernels.recurrence.problem import Problem, ceil_div
from pallas_kernels.recurrence.schedules.persistent import PersistentSchedule, Result, Workspace
from pallas_kernels.recurrence.thread_tile import Position, ThreadTile
from pallas_kernels.simt import WARP, Buffer, Machine, Value


class ThreadSchedule(PersistentSchedule):
    name = "thread"
    threads_work_alone = True

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[Self]:
        if problem.hidden <= 2:
            rows = min(WARP, ceil_div(problem.batch * problem.directions, problem.target.sms))
            yield from filter(cls.fits, [cls(Config(problem, rows=rows, stages=8, tile_pairs=1))])

    def fits(self) -> bool:
        return self.config.problem.hidden <= 2 and self.config.tile_pairs == 1 and super().fits()

    def nanoseconds(self) -> float:
        """Where it fits, nothing is faster."""
        return 0.0

    def _arrange_weights(self, recurrent_kernel: jax.Array) -> jax.Array:
        padding = (0, 2 - self.config.problem.hidden)
        weights = jnp.pad(recurrent_kernel, [(0, 0), padding, (0, 0), padding])
        return weights.reshape(len(weights), -1)

    def open_matmul(
        self, gpu: Machine, position: Position, weights: Buffer, workspace: Workspace
    ) -> "ThreadMatmul":
        return ThreadMatmul(gpu, self.config.problem, weights, position)


class ThreadMatmul:
    """A `Matmul` in which what is sent stays in the sender's registers."""

    def __init__(self, gpu: Machine, problem: Problem, weights: Buffer, position: Position) -> None:
        self.problem = problem
        pairs = [
            gpu.load(weights.at(position.direction, 2 * index), problem.pair_words)
            for index in range(2 * problem.gates)
        ]
        pairs = [gpu.unpack(words, problem.dtype) for words in pairs]
        self.weights = pairs[: problem.gates], pairs[problem.gates :]  # from unit, gate, to unit

    def send(self, step: Value, tile: ThreadTile, slices: Sequence[Pair]) -> Any:
        return [list(pair) for pair in slices]

    def multiply(self, step: Value, meanwhile: Callable[[], Result]) -> Result:
        return meanwhile()

    def receive(self, step: Value, tile: ThreadTile, sent: Any) -> list[Pair]:
        weights, units, gates = self.weights, range(self.problem.hidden), range(self.problem.gates)
        if self.problem.backward:
            terms = [[sent[g][j] * weights[i][g][j] for g in gates for j in units] for i in (0, 1)]
            return [[total(terms[0]), total(terms[1])]]
        return [
            [total([sent[0][i] * weights[i][g][j] for i in units]) for j in (0, 1)] for g in gates
        ]

    def close(self, step: Value) -> None:
        """Nothing is in flight."""
