"""The thread schedule: no thread waits for another.

Either units never mix, as in a minGRU; or a thread has them all, as the row is written out in
scalars or no slice has more than two.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from pallas_kernels.recurrence.codegen.arithmetic import Share, as_pair, combiner, total
from pallas_kernels.recurrence.codegen.layout import Layout
from pallas_kernels.recurrence.codegen.thread_tile import Buffers, Position, ThreadTile
from pallas_kernels.recurrence.codegen.time_loop import Result, StageRunner
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.kernel import Kernel, Stage
from pallas_kernels.recurrence.planning.matmul_tiling import PAIRS, TILE
from pallas_kernels.recurrence.planning.problem import Problem, ceil_div
from pallas_kernels.recurrence.schedules.base import Call
from pallas_kernels.recurrence.schedules.persistent import StagedSchedule, Workspace
from pallas_kernels.simt import WARPGROUP, Machine, Value

_MOST_WEIGHTS = 128  # of a thread, which keeps them in registers


def tilings(problem: Problem) -> Iterator[Config]:
    """From the deepest prefetch down. Blocks are small until each SM has one."""
    rows, sms = problem.weight_sets * problem.batch * problem.heads, problem.target.sms
    shape: dict[str, Any]
    if problem.width <= 2:
        shape = {"rows": min(WARPGROUP, problem.batch, ceil_div(rows, sms)), "tile_pairs": 1}
    else:  # a block gets 32 units of a row at least
        tiles, most = ceil_div(problem.width, TILE), WARPGROUP // PAIRS
        block_tiles = min(max(2, 2 ** (rows * tiles // sms).bit_length() // 2), most)
        shape = {"blocks": ceil_div(tiles, block_tiles), "rows": max(1, block_tiles // tiles)}
    for prefetch in (8, 4, 2) if problem.mixes_units else (16, 8, 4, 2):
        yield Config(problem, prefetch=prefetch, **shape)


class ThreadSchedule(StagedSchedule):
    name = "thread"
    threads_work_alone = True

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[Self]:
        yield from itertools.islice(filter(cls.fits, map(cls, tilings(problem))), 1)

    def fits(self) -> bool:
        problem = self.config.problem
        weights = sum(4 * len(each.inner) * len(each.outer) for each in problem.products)
        has_whole_rows = problem.width <= 2 and self.config.blocks == self.config.tile_pairs == 1
        alone = not problem.mixes_units or (has_whole_rows and weights <= _MOST_WEIGHTS)
        return alone and not any(stage.gathered for stage in problem.stages) and super().fits()

    def nanoseconds(self) -> float:
        """Where it fits, only chunks of time can be faster, and their time is counted from this."""
        return 0.0

    def _layout(self, call: Call) -> Layout:
        return Layout.of(call.kernel, self.config.problem, time_major=call.time_major)

    def _open_stages(
        self,
        gpu: Machine,
        kernel: Kernel,
        position: Position,
        weights: Buffers,
        workspace: Workspace,
    ) -> list[StageRunner]:
        matrix = position.matrix(self.config)
        return [ThreadStage(gpu, kernel, stage, weights, matrix) for stage in kernel.stages]


class ThreadStage:
    """A `StageRunner` in which what is sent stays in the sender's registers."""

    def __init__(
        self, gpu: Machine, kernel: Kernel, stage: Stage, weights: Buffers, matrix: Value
    ) -> None:
        self.gpu, self.kernel, self.stage = gpu, kernel, stage
        self.weights: dict[Node, list[list[Value]]] = {}  # from inner unit to outer unit
        for node in stage.products:
            product = node.parameter
            buffer, words = weights[product.weights], product.dtype.itemsize // 2
            rows, columns = buffer.shape[-2:]
            places = itertools.product(range(rows), range(0, columns, 2))
            pairs = [gpu.load(buffer.at(matrix * rows + row) + at, words) for row, at in places]
            flat = [x for pair in pairs for x in gpu.unpack(pair, product.dtype)]
            inner, outer = 2 * len(product.inner), 2 * len(product.outer)
            self.weights[node] = [
                flat[i::inner] if product.transposed else flat[i * outer : (i + 1) * outer]
                for i in range(inner)
            ]

    def send(self, step: Value, tile: ThreadTile, values: Mapping[Node, Share]) -> list[Share]:
        return [as_pair(values[node]) for node in self.stage.operands]

    def begin(self) -> None:
        """Nothing travels."""

    def exchange(self, step: Value, meanwhile: Callable[[], Result]) -> Result:
        return meanwhile()

    def receive(self, step: Value, tile: ThreadTile, sent: list[Share]) -> dict[Node, Share]:
        given, values = dict(zip(self.stage.operands, sent, strict=True)), {}

        def real_units(node: Node, widths: tuple[int, ...]) -> dict[int, Value]:
            slices = enumerate(zip(node.operands, widths, strict=True))
            return {
                2 * i + unit: given[x][unit] for i, (x, width) in slices for unit in range(width)
            }

        for node, weights in self.weights.items():
            xs = real_units(node, node.parameter.inner)
            for result in self.kernel.results_of[node]:
                columns = range(2 * result.parameter, 2 * result.parameter + 2)
                values[result] = [
                    total([x * weights[i][j] for i, x in xs.items()]) for j in columns
                ]
        for node in self.stage.reductions:
            terms = list(real_units(node, node.parameter).values())
            if node.operation == "reduce_deviations":
                mean = total(terms) / len(terms)
                terms = [(x - mean) * (x - mean) for x in terms]
            values[node] = [total(terms, combiner(self.gpu, node)[0]).astype(node.dtype)]
        return values

    def drain(self, step: Value) -> None:
        """Nothing is in flight."""

    def finish(self) -> None:
        """Nothing is left to do."""
