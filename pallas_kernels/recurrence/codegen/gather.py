"""The gathers and folds of a stage, in which a thread reads what others of its row hold.

Every thread posts its pairs of the source slices to every block. Then it loads the ones that its
indices name, or that its terms need.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from pallas_kernels.recurrence.codegen.arithmetic import Share, as_pair
from pallas_kernels.recurrence.codegen.folds import locate, run_fold
from pallas_kernels.recurrence.codegen.matmul import Region
from pallas_kernels.recurrence.codegen.thread_tile import Buffers, ThreadTile
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.kernel import Stage, gathered_by
from pallas_kernels.simt import Machine, Shared, Value


class Gathers:
    """The inbox holds `[row, source slice, unit]`, with each slice padded to whole tiles."""

    def __init__(
        self, gpu: Machine, config: Config, stage: Stage, region: Region, tables: Buffers
    ) -> None:
        self.gpu, self.config, self.region, self.tables = gpu, config, region, tables
        self.nodes = stage.gathers
        spans = [config.span(width) for _, width in stage.gathered]
        *starts, self.row_words = itertools.accumulate(spans, initial=0)
        self.starts = dict(zip(stage.gathered, starts, strict=True))

    def send(self, step: Value, tile: ThreadTile, values: Mapping[Node, Share]) -> list[Share]:
        """The result is each gather's indices, for `receive`."""
        for (node, width), start in self.starts.items():
            units = tile.units[width]
            place = Shared(tile.row * self.row_words + units.first, start)
            post = functools.partial(self.region.post, step, None, place, as_pair(values[node]))
            self.gpu.when(units.owned, post)
        return [values[x.operands[0]] if x.operation == "gather" else [] for x in self.nodes]

    def receive(self, step: Value, tile: ThreadTile, indices: Sequence[Share]) -> dict[Node, Share]:
        row = self.region.inbox(step) + jnp.minimum(tile.row, self.config.rows - 1) * self.row_words

        def share(node: Node, pair: Share) -> Share:
            sources = gathered_by(node)
            starts, widths = [self.starts[x] for x in sources], [width for _, width in sources]
            if node.operation == "fold":
                return run_fold(tile, node, self.tables, row, starts)
            return [self.gpu.load(row + locate(index, starts, widths))[0] for index in pair]

        return {node: share(node, pair) for node, pair in zip(self.nodes, indices, strict=True)}
