"""What the planner needs to know about one pass over time: its sizes, without its equations."""

import dataclasses
from typing import NamedTuple

from pallas_kernels.recurrence.ir.graph import ancestors
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.operations import DOUBLE, Product, word_count
from pallas_kernels.recurrence.planning.chunk_shape import ChunkShape
from pallas_kernels.recurrence.planning.kernel import Kernel, slots
from pallas_kernels.recurrence.planning.timetable import Timetable
from pallas_kernels.target import Target

_LONG_FUNCTIONS = {"sin", "cos", "tan", "atan2", "tanh", "erf", "log", "log1p", "pow"}
_LONG_FUNCTION = 15  # operations


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def reduction_words(node: Node) -> int:
    """What a tile's part in a reduction takes. Squared deviations travel with their mean."""
    return 2 if node.operation == "reduce_deviations" else word_count(node.operands[0].dtype)


def _operations(kernel: Kernel) -> int:
    return sum(bool(node.operands) for node in kernel.nodes if node.width or kernel.by_thread)


class FoldShape(NamedTuple):
    """A fold's sizes.

    Attributes:
        operations: Those of a term, where a function such as a sine counts as several.
        table_words: What a pair of units reads from tables for each term.
        result_words: Of a pair of units.
    """

    terms: int
    width: int
    operations: int
    table_words: int
    result_words: int = 2

    @classmethod
    def of(cls, node: Node) -> "FoldShape":
        fold = node.parameter
        body = [each for each in ancestors([fold.body]) if each.operands]
        pairs = [x for x in body if x.operation == "lookup" and x.width and x.parameter.stride]
        words = 2 * sum(word_count(x.dtype) for x in pairs), 2 * word_count(fold.body.dtype)
        return cls(fold.terms, node.width, sum(map(_cost, body)), *words)


def _cost(node: Node) -> int:
    is_long = node.operation in _LONG_FUNCTIONS or (node.operation, node.dtype) == ("exp", DOUBLE)
    return _LONG_FUNCTION * word_count(node.dtype) if is_long else 1


class StageShape(NamedTuple):
    """A stage's products, the words of its reductions, the widths that it gathers, its folds."""

    products: tuple[Product, ...] = ()
    reduction_words: int = 0
    gathered: tuple[int, ...] = ()
    folds: tuple[FoldShape, ...] = ()

    @property
    def reaches_every_tile(self) -> bool:
        """Whether each thread with units reads what all the others of its row have sent."""
        return bool(self.reduction_words or self.gathered)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A forward or a backward pass, and the GPU that it is to run on.

    Attributes:
        weight_sets: The number of sets of weights, which `vmap` over the weights makes.
        batch: The rows of each set.
        heads: The independent recurrences whose columns lie side by side in each array: the step's
            heads, for each direction in turn.
        widths: The distinct widths of the slices, the largest last.
        alignment: See `Numerics`.
        input_words: What a step reads from global memory for each pair of units in each row.
        slices: The most that a thread holds for a row at once.
        vectors: How many more it holds that are the same at every step.
        operations: The elementwise nodes of a step.
        chunk_shape: None unless the step is affine. Nothing else depends on T.
    """

    backward: bool
    weight_sets: int
    batch: int
    heads: int
    widths: tuple[int, ...]
    stages: tuple[StageShape, ...]
    alignment: int
    input_words: int
    slices: int
    vectors: int
    operations: int
    target: Target
    chunk_shape: ChunkShape | None = None

    @classmethod
    def of(
        cls, kernel: Kernel, sets: int, batch: int, heads: int, target: Target, steps: int = 0
    ) -> "Problem":
        stages = [
            StageShape(
                tuple(node.parameter for node in stage.products),
                sum(map(reduction_words, stage.sent_reductions)),
                tuple(width for _, width in stage.gathered),
                tuple(map(FoldShape.of, stage.folds)),
            )
            for stage in kernel.stages
        ]
        written = slots([*kernel.next_carries, *kernel.results, *kernel.totals])
        widths = {node.width for node in kernel.nodes} | {slot.width for slot in written}
        widths |= {
            w for stage in stages for each in stage.products for w in each.inner + each.outer
        }
        widths |= {w for stage in kernel.stages for n in stage.reductions for w in n.parameter}
        widths |= {width for stage in stages for width in stage.gathered}
        return cls(
            backward=kernel.backward,
            weight_sets=sets,
            batch=batch,
            heads=heads,
            widths=tuple(sorted(widths - {0})) or (1,),
            stages=tuple(stages),
            alignment=kernel.numerics.alignment,
            input_words=sum(slot.words for slot in kernel.streamed),
            slices=Timetable(kernel).most_held,
            vectors=sum(word_count(node.dtype) for node in kernel.fixed if node.width),
            operations=_operations(kernel),
            target=target,
            chunk_shape=ChunkShape.of(kernel, steps) if steps else None,
        )

    @property
    def width(self) -> int:
        return self.widths[-1]

    @property
    def products(self) -> list[Product]:
        return [product for stage in self.stages for product in stage.products]

    @property
    def largest_product(self) -> Product | None:
        return max(self.products, key=lambda p: sum(p.inner) * sum(p.outer), default=None)

    @property
    def folds(self) -> list[FoldShape]:
        return [fold for stage in self.stages for fold in stage.folds]

    @property
    def mixes_units(self) -> bool:
        return self.stages != (StageShape(),)

    @property
    def has_many_stages(self) -> bool:
        return len(self.stages) > 2

    def uses_tensor_cores(self, product: Product) -> bool:
        """If not, the product is made of float32 multiply-adds."""
        return not product.exact and self.target.multiplies(product.dtype)
