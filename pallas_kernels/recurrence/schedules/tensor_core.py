"""What the persistent schedules on tensor cores share: all but the exchange between blocks."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import ClassVar, Self

import jax

from pallas_kernels.recurrence.config import TILE, Config
from pallas_kernels.recurrence.exchange import Exchange, LocalExchange
from pallas_kernels.recurrence.matmul import TensorCoreMatmul
from pallas_kernels.recurrence.problem import Problem, ceil_div
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.persistent import PersistentSchedule, Workspace
from pallas_kernels.recurrence.thread_tile import Position
from pallas_kernels.recurrence.weights import arrange_weights, shared_weight_words
from pallas_kernels.simt import Buffer, Machine
from pallas_kernels.target import SM_REGISTERS, THREAD_REGISTERS, Target

_MOST_ROWS_PER_THREAD = 4
_ROWS = (1, 2, 4, 6, 8, 10, 12, 16, 24, 32)
_WARPS = ((4, 0), (8, 0), (8, 4))  # in all, and idle in the matmul


class TensorCoreSchedule(PersistentSchedule):
    """A subclass says how large a block group may be, and how its blocks exchange data."""

    # What is left of a block group's time when it shares its SMs with another.
    unhidden_share: ClassVar[float] = 0.8

    @classmethod
    @abc.abstractmethod
    def group_sizes(cls, target: Target) -> range:
        """How many blocks a block group may have."""

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[Self]:
        for config in _tilings(problem, cls.group_sizes(problem.target)):
            # Blocks that take turns hide each other's waits, and gain more from being small.
            one_wave = config.block_groups <= cls(config)._groups_at_once()
            spare = THREAD_REGISTERS - _working_registers(config)
            ways = (
                cls(dataclasses.replace(config, weight_registers=spare, stages=stages))
                for stages in ((8, 4, 2) if one_wave else (4, 2))
            )
            yield from itertools.islice(filter(cls.fits, ways), 1)

    def fits(self) -> bool:
        config, problem = self.config, self.config.problem
        return (
            config.blocks in self.group_sizes(problem.target)
            and (config.rows <= 4 or config.rows % 2 == 0)  # from 5 up, a lane has two
            and problem.target.multiplies(problem.dtype)
            and super().fits()
        )

    def nanoseconds(self) -> float:
        config, target = self.config, self.config.problem.target
        waves = ceil_div(config.block_groups, self._groups_at_once())
        registers = config.threads * (_working_registers(config) + 4 * config.fragments)
        per_sm = max(1, min(SM_REGISTERS // registers, target.shared_words // self.memory.words))
        turns = max(ceil_div(waves, per_sm), 1 + (waves - 1) * self.unhidden_share)
        return (costs.block_nanoseconds(config) + self._exchange_nanoseconds()) * turns

    def _groups_at_once(self) -> int:
        """How many block groups can run with an SM to each block."""
        return self.config.problem.target.sms // self.config.blocks

    @abc.abstractmethod
    def _exchange_nanoseconds(self) -> float: ...

    def _regions(self) -> dict[str, int]:
        config = self.config
        return super()._regions() | {
            "operands": config.operand_words,
            "partials": config.partial_words,
            "weights": shared_weight_words(config),
        }

    def _arrange_weights(self, recurrent_kernel: jax.Array) -> jax.Array:
        return arrange_weights(recurrent_kernel, self.config)

    def open_matmul(
        self, gpu: Machine, position: Position, weights: Buffer, workspace: Workspace
    ) -> TensorCoreMatmul:
        config, memory = self.config, self.memory

        def local(region: str, words: int) -> Exchange:
            return LocalExchange(gpu, memory[region], words, self._regions()[region] // words)

        operands = local("operands", config.operand_words)
        partials = local("partials", config.partial_words)
        if config.problem.backward:
            partials = self._open_exchange(gpu, "partials", position, workspace)
        else:
            operands = self._open_exchange(gpu, "operands", position, workspace)
        spare = memory["weights"]
        return TensorCoreMatmul(gpu, config, position, weights, spare, operands, partials)

    @abc.abstractmethod
    def _open_exchange(
        self, gpu: Machine, region: str, position: Position, workspace: Workspace
    ) -> Exchange:
        """The exchange across the block group, whose inbox is that region of shared memory."""


def _tilings(problem: Problem, group_sizes: Iterable[int]) -> Iterator[Config]:
    """The tilings whose weights may fit on chip, before registers and stages are chosen."""
    tiles = ceil_div(problem.hidden, TILE)
    # With any other number of blocks, the last would own nothing. Forward, that is worth it where
    # it makes the number even, as warps can then split each sum in two.
    useful = {ceil_div(tiles, each) for each in range(1, tiles + 1)}
    useful |= {blocks + blocks % 2 for blocks in useful if blocks > 16 and not problem.backward}
    useful = useful.intersection(group_sizes)
    weight_words = problem.gates * problem.hidden**2 * problem.dtype.itemsize // 4
    room = SM_REGISTERS + problem.target.shared_words
    sizes = [blocks for blocks in sorted(useful) if blocks * room > weight_words]
    row_counts = [n for n, fewer in zip(_ROWS, (0, *_ROWS), strict=False) if fewer < problem.batch]
    for blocks, rows, (warps, idle) in itertools.product(sizes, row_counts, _WARPS):
        for split_k in range(1, warps - idle + 1):
            try:
                config = Config(problem, blocks, rows, warps, idle, split_k)
            except ValueError:
                continue
            if config.rows_per_thread <= _MOST_ROWS_PER_THREAD:
                yield config


def _working_registers(config: Config) -> int:
    """About how many registers a thread needs for all but weights, with an LSTM's gates."""
    base, each_row = (76, 20) if config.problem.backward else (68, 16)
    return base + each_row * config.rows_per_thread + config.rows // 2
