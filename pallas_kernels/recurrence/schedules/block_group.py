"""What the schedules share in which a block group works together: all but the exchange."""

import abc
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

from pallas_kernels.recurrence.codegen.exchange import Exchange, Inbox, LocalExchange
from pallas_kernels.recurrence.codegen.matmul import (
    ExactMatmul,
    PiecewiseMatmul,
    Region,
    TensorCoreMatmul,
    WarpgroupMatmul,
)
from pallas_kernels.recurrence.codegen.stage import Exchanges, SharedStage
from pallas_kernels.recurrence.codegen.thread_tile import Buffers, Position
from pallas_kernels.recurrence.codegen.time_loop import StageRunner
from pallas_kernels.recurrence.codegen.weights import (
    STREAMED_IN_FLIGHT,
    WeightMemory,
    shared_weight_words,
    streamed_weights,
)
from pallas_kernels.recurrence.ir.operations import FLOAT
from pallas_kernels.recurrence.planning.config import Channel, Config, StageTiling
from pallas_kernels.recurrence.planning.kernel import Kernel
from pallas_kernels.recurrence.planning.matmul_tiling import (
    TILE,
    MatmulTiling,
    best_split,
    one_way_team,
)
from pallas_kernels.recurrence.planning.problem import Problem, ceil_div
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.persistent import StagedSchedule, Workspace
from pallas_kernels.simt import Machine
from pallas_kernels.target import SM_REGISTERS, THREAD_REGISTERS, Target

MOST_ROWS_PER_THREAD = 4
_MOST_EXACT_ROWS = 8
_MOST_GAIN_FROM_DETAILS = 1.15  # of the best of an outline's variants, over its estimate
_LIKELY_WEIGHT_REGISTERS = 160
_MOST_STREAMED = 120  # fragments of a warp. With more, the weights would not stay in L2.
_FOLD_REGISTERS = 32  # for the loads that are in flight
_ROWS = (1, 2, 4, 6, 8, 10, 12, 16, 24, 32)
_WARPS = ((4, 0), (8, 0), (8, 4))  # in all, and idle in the matmul


class BlockGroupSchedule(StagedSchedule):
    """A subclass says how large a block group may be, and how its blocks exchange data."""

    # What is left of a block group's time when it shares its SMs with another.
    unhidden_share: ClassVar[float] = 0.8

    @classmethod
    @abc.abstractmethod
    def group_sizes(cls, target: Target) -> range:
        """How many blocks a block group may have."""

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[Self]:
        for outline in cls._outlines(problem):
            yield from cls._variants(outline)

    @classmethod
    def contenders(cls, problem: Problem, to_beat: float) -> Iterator[Self]:
        """There are thousands of candidates, so only the promising outlines are filled in."""
        floor = costs.NANOSECONDS["block: elementwise work"]
        floor += len(problem.stages) * cls._least_latency()
        outlines = map(cls, cls._outlines(problem) if floor < to_beat else ())
        in_time = (each for each in outlines if floor * each._turns(each._waves()) < to_beat)
        estimates = [(each._estimate(), each.config) for each in in_time]
        for estimate, outline in sorted(estimates, key=lambda pair: pair[0]):
            if estimate > _MOST_GAIN_FROM_DETAILS * to_beat:
                return
            for schedule in cls._variants(outline):
                to_beat = min(to_beat, schedule.nanoseconds())
                yield schedule

    @classmethod
    def _least_latency(cls) -> float:
        """No exchange takes less."""
        return 0

    @classmethod
    def _outlines(cls, problem: Problem) -> Iterator[Config]:
        """A config for each way to share out rows and units among blocks, with likely details."""
        sizes = _block_counts(problem, cls.group_sizes(problem.target))
        for blocks, rows in itertools.product(sizes, row_counts(problem, _ROWS)):
            split_k = 1
            if largest := problem.largest_product:
                split_k = best_split(largest, blocks, one_way_team(largest, blocks), 8, False)
            with contextlib.suppress(ValueError):
                yield Config(problem, blocks, rows, 8, 0, split_k, _LIKELY_WEIGHT_REGISTERS)

    @classmethod
    def _variants(cls, outline: Config) -> Iterator[Self]:
        """The schedules that fit, and differ from an outline in what is done inside a block."""
        # Blocks that take turns hide each other's waits, and gain more from being small.
        prefetches = (8, 4, 2) if cls(outline)._waves() == 1 else (4, 2)
        # With many stages, a quick exchange is worth more than having all the weights on chip.
        for config in _ways_to_use_warps(outline):
            ways = cls._placements(config, prefetches, may_stream=outline.problem.has_many_stages)
            yield from itertools.islice(filter(cls.fits, ways), 1)

    @classmethod
    def _placements(
        cls, config: Config, prefetches: Sequence[int], *, may_stream: bool
    ) -> Iterator[Self]:
        """Ways to share out registers and shared memory, the best first."""

        def placed(prefetch: int, streamed: int = 0) -> Any:
            own = dataclasses.replace(config, streamed=streamed) if streamed else config
            spare = max(0, THREAD_REGISTERS - working_registers(own))
            return cls(dataclasses.replace(own, prefetch=prefetch, weight_registers=spare))

        for prefetch in prefetches:
            yield placed(prefetch)
        streamed = 0  # a first guess falls short if some products leave warps idle
        while may_stream and config.fragments:
            words = placed(prefetches[-1], max(1, streamed)).memory.words
            excess = words - config.problem.target.shared_words
            streamed += len(config.matmuls) + ceil_div(excess, 4 * config.threads)
            if excess <= 0 or streamed > min(config.fragments, _MOST_STREAMED):
                return
            yield placed(prefetches[-1], streamed)

    def fits(self) -> bool:
        config, problem = self.config, self.config.problem
        exact = [each for each in problem.products if not problem.uses_tensor_cores(each)]
        return (
            problem.mixes_units
            and config.blocks in self.group_sizes(problem.target)
            and (config.rows <= 4 or config.rows % 2 == 0)  # from 5 up, a lane has two
            and all(each.dtype == FLOAT and config.rows <= _MOST_EXACT_ROWS for each in exact)
            and super().fits()
        )

    def nanoseconds(self) -> float:
        config, target = self.config, self.config.problem.target
        if self._waves() == 1:
            return self._estimate()
        registers = config.threads * (working_registers(config) + 4 * config.fragments)
        per_sm = max(1, min(SM_REGISTERS // registers, target.shared_words // self.memory.words))
        return self._step_nanoseconds() * self._turns(per_sm)

    def _estimate(self) -> float:
        """The time if an SM has room for all the blocks that it must take."""
        return self._step_nanoseconds() * self._turns(self._waves())

    def _step_nanoseconds(self) -> float:
        """That of a block group with an SM to each block."""
        exchanges = sum(map(self._exchange_nanoseconds, self.config.channels))
        return costs.block_nanoseconds(self.config) + exchanges

    def _turns(self, per_sm: int) -> float:
        """How many times as long all block groups take as one, with so many blocks on an SM."""
        waves = self._waves()
        return max(ceil_div(waves, per_sm), 1 + (waves - 1) * self.unhidden_share)

    def _waves(self) -> int:
        return ceil_div(self.config.block_groups, self._groups_at_once())

    def _groups_at_once(self) -> int:
        """How many block groups can run with an SM to each block."""
        return self.config.problem.target.sms // self.config.blocks

    @abc.abstractmethod
    def _exchange_nanoseconds(self, channel: Channel) -> float: ...

    def _buffers(self, stage: StageTiling) -> Exchanges:
        """How many each inbox has. One is enough if a barrier parts readers from writers."""
        return Exchanges(2 if stage.gathered.has_reductions else 1, 1, 1, 1)

    def _regions(self) -> dict[str, int]:
        regions = super()._regions()
        for index, stage in enumerate(self.config.stages):
            inboxes = zip(Exchanges._fields, _inbox_words(stage), self._buffers(stage), strict=True)
            regions |= {f"{name} {index}": words * buffers for name, words, buffers in inboxes}
        matmuls = self.config.matmuls
        return regions | {
            each.weights: shared_weight_words(self.config, matmuls[each]) for each in matmuls
        }

    def _workspace(self) -> Workspace:
        tilings = self.config.matmuls.items()
        streamed = {each.weights: streamed_weights(self.config, tiling) for each, tiling in tilings}
        return self._channel_workspace()._replace(streamed=streamed)

    def _channel_workspace(self) -> Workspace:
        return Workspace()

    def _open_stages(
        self,
        gpu: Machine,
        kernel: Kernel,
        position: Position,
        weights: Buffers,
        workspace: Workspace,
    ) -> list[StageRunner]:
        config, memory = self.config, self.memory

        def open_matmul(
            stage: StageTiling, tiling: MatmulTiling, *regions: Region
        ) -> TensorCoreMatmul:
            name, rounds = tiling.product.weights, config.problem.uses_tensor_cores(tiling.product)
            on_tensor_cores = WarpgroupMatmul if tiling.by_warpgroups else TensorCoreMatmul
            kind: Any = on_tensor_cores if rounds else ExactMatmul
            if stage.pieces and tiling.gathers:
                kind = functools.partial(PiecewiseMatmul, stage.pieces)
            places = WeightMemory(weights[name], memory[name], workspace.streamed[name])
            return kind(gpu, config, tiling, position, places, *regions)

        def open_exchanges(index: int, stage: StageTiling) -> Iterator[Exchange | None]:
            channels = Exchanges(stage.gathered, None, None, stage.scattered)
            inboxes = Exchanges._fields, channels, _inbox_words(stage), self._buffers(stage)
            for name, channel, words, buffers in zip(*inboxes, strict=True):
                start = memory[f"{name} {index}"]
                if words and channel:
                    inbox = Inbox(gpu, config, position, channel, start, buffers)
                    yield self._open_channel(inbox, workspace)
                else:
                    yield LocalExchange(gpu, start, words, buffers) if words else None

        self._prepare_channels(gpu)
        return [
            SharedStage(
                gpu,
                kernel,
                stage,
                tiling,
                Exchanges(*open_exchanges(i, tiling)),
                functools.partial(open_matmul, tiling),
                position,
                weights,
            )
            for i, (stage, tiling) in enumerate(zip(kernel.stages, config.stages, strict=True))
        ]

    def _prepare_channels(self, gpu: Machine) -> None:
        """In the kernel: whatever must come before the first words are posted."""

    @abc.abstractmethod
    def _open_channel(self, inbox: Inbox, workspace: Workspace) -> Exchange:
        """In the kernel: the exchange across the block group."""


def _inbox_words(stage: StageTiling) -> Exchanges:
    own = stage.own_operand_words, stage.own_partial_words
    gathered = stage.pieces.held * stage.pieces.slot_words if stage.pieces else stage.gathered.words
    return Exchanges(gathered, *own, stage.scattered.words)


def _block_counts(problem: Problem, group_sizes: Iterable[int]) -> list[int]:
    """The sizes of the block groups on whose SMs the weights may fit."""
    tiles = ceil_div(problem.width, TILE)
    # With any other number of blocks, the last would own nothing.
    useful = {ceil_div(tiles, each) for each in range(1, tiles + 1)}
    # Where a product gathers, that is worth it if it makes the number even, as warps can then split
    # each sum in two.
    if any(sum(each.inner) <= sum(each.outer) for each in problem.products):
        useful |= {blocks + blocks % 2 for blocks in useful if blocks > 16}
    useful = useful.intersection(group_sizes)
    weight_bytes = sum(sum(p.inner) * sum(p.outer) * p.dtype.itemsize for p in problem.products)
    room = 4 * (SM_REGISTERS + problem.target.shared_words)
    return [blocks for blocks in sorted(useful) if blocks * room > weight_bytes]


def row_counts(problem: Problem, counts: Sequence[int]) -> list[int]:
    """Those up to the first that holds the whole batch."""
    return [n for n, fewer in zip(counts, (0, *counts), strict=False) if fewer < problem.batch]


def _ways_to_use_warps(outline: Config) -> Iterator[Config]:
    problem = outline.problem
    for warps, idle in _WARPS:
        for split_k in range(1, warps - idle + 1) if problem.products else [1]:
            try:
                config = Config(problem, outline.blocks, outline.rows, warps, idle, split_k)
            except ValueError:
                continue
            if config.rows_per_thread <= MOST_ROWS_PER_THREAD and (
                config.rows_per_thread == 1 or working_registers(config) <= THREAD_REGISTERS
            ):
                yield config


def working_registers(config: Config) -> int:
    """About how many registers a thread needs for all but weights. An LSTM's are the least."""
    problem = config.problem
    base, each_row, slices = (76, 20, 18) if problem.backward else (68, 16, 10)
    each_row += 2 * max(0, problem.slices - slices)
    vectors = 2 * max(0, problem.vectors - 4 * (not problem.backward))
    addresses = 4 * max(0, len(config.channels) + len(config.matmuls) - 2)
    each_row_set = each_row * config.rows_per_thread + vectors
    streaming = 4 * (STREAMED_IN_FLIGHT + 5 * config.by_warpgroups) * (config.streamed > 0)
    base += config.table_registers or _FOLD_REGISTERS * bool(problem.folds)
    at_once = (stage.pieces.tiling.warp_outer_tiles for stage in config.stages if stage.pieces)
    sums = config.rows // 2 * max(at_once, default=1)
    return base + each_row_set * config.row_sets + sums + addresses + streaming
