"""One thread's part in a stage, when the threads of a row lie in several warps or blocks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from pallas_kernels.recurrence.codegen.arithmetic import Share
from pallas_kernels.recurrence.codegen.exchange import Exchange
from pallas_kernels.recurrence.codegen.folds import SharedFold
from pallas_kernels.recurrence.codegen.gather import Gathers
from pallas_kernels.recurrence.codegen.matmul import Region, TensorCoreMatmul
from pallas_kernels.recurrence.codegen.row_reduction import RowReductions
from pallas_kernels.recurrence.codegen.thread_tile import Buffers, Position, ThreadTile
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.planning.config import StageTiling
from pallas_kernels.recurrence.planning.kernel import Kernel, Stage
from pallas_kernels.recurrence.planning.matmul_tiling import MatmulTiling
from pallas_kernels.simt import Machine, Value

Result = TypeVar("Result")


class Exchanges(NamedTuple):
    """Those of `StageTiling`'s inboxes. One that would be empty is None."""

    gathered: Any
    own_operands: Any
    own_partials: Any
    scattered: Any


class SharedStage:
    """A `StageRunner`. All that it gathers travels together, and so does all that it scatters."""

    def __init__(
        self,
        gpu: Machine,
        kernel: Kernel,
        stage: Stage,
        tiling: StageTiling,
        exchanges: Exchanges,
        open_matmul: Callable[[MatmulTiling, Region, Region], TensorCoreMatmul],
        position: Position,
        tables: Buffers,
    ) -> None:
        self.kernel, self.exchanges = kernel, exchanges
        nodes = {node.parameter: node for node in stage.products}
        self.matmuls: dict[Node, TensorCoreMatmul] = {}
        filled = dict.fromkeys(exchanges, 0)

        def take(exchange: Exchange, words: int) -> Region:
            filled[exchange] += words
            return Region(exchange, filled[exchange] - words)

        for each in sorted(tiling.matmuls, key=lambda each: each.scatters):
            operands = exchanges.gathered if each.gathers else exchanges.own_operands
            partials = exchanges.scattered if each.scatters else exchanges.own_partials
            regions = take(operands, each.operand_words), take(partials, each.partial_words)
            self.matmuls[nodes[each.product]] = open_matmul(each, *regions)
        region = Region(exchanges.gathered, filled[exchanges.gathered])
        self.reductions = (
            RowReductions(gpu, tiling, stage, region) if tiling.reduction_words else None
        )
        region = region._replace(start=region.start + tiling.all_reduction_words)
        self.gathers = Gathers(gpu, tiling.config, stage, region)
        self.folds = [
            SharedFold(
                node,
                own,
                self.gathers,
                take(exchanges.scattered if own.scatters else exchanges.own_partials, own.words),
                position,
                tables,
            )
            for node, own in zip(stage.folds, tiling.folds, strict=True)
        ]

    def send(self, step: Value, tile: ThreadTile, values: Mapping[Node, Share]) -> list[Share]:
        for node, matmul in self.matmuls.items():
            matmul.send(step, tile, [values[operand] for operand in node.operands])
        if self.reductions:
            self.reductions.send(step, tile, values)
        return self.gathers.send(step, tile, values)

    def begin(self) -> None:
        """`exchange` does it all."""

    def exchange(self, step: Value, meanwhile: Callable[[], Result]) -> Result:
        def deliver(*exchanges: Exchange | None, overlapped: bool) -> Any:
            for each in filter(None, exchanges):
                each.send(step)
                each.meet(step)
                each.fetch(step)
            result = meanwhile() if overlapped else None
            for each in filter(None, exchanges):
                each.receive(step)
            return result

        gathered, own_operands, own_partials, scattered = self.exchanges
        before = deliver(gathered, own_operands, overlapped=not scattered)
        self.multiply(step)
        after = deliver(scattered, own_partials, overlapped=bool(scattered))
        return after if scattered else before

    def multiply(self, step: Value) -> None:
        for matmul in self.matmuls.values():
            matmul.multiply(step)
        for fold in self.folds:
            fold.compute(step)

    def receive(self, step: Value, tile: ThreadTile, sent: list[Share]) -> dict[Node, Share]:
        values = (
            self.reductions.receive(step, tile) if self.reductions and self.reductions.nodes else {}
        )
        values |= self.gathers.receive(step, tile, sent) if sent else {}
        values |= {fold.node: fold.receive(step, tile) for fold in self.folds}
        for node, matmul in self.matmuls.items():
            results = self.kernel.results_of[node]
            shares = matmul.receive(step, tile, [result.parameter for result in results])
            values |= zip(results, shares, strict=True)
        return values

    def drain(self, step: Value) -> None:
        if self.exchanges.gathered:
            self.exchanges.gathered.drain(step)

    def finish(self) -> None:
        for matmul in self.matmuls.values():
            matmul.finish()
