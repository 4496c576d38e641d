"""The weights' way to the tensor cores: each thread loads its own, and keeps them nearby."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.thread_tile import Position
from pallas_kernels.recurrence.codegen.weight_tiles import WeightTiles
from pallas_kernels.recurrence.ir.operations import FLOAT
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.matmul_tiling import MatmulTiling
from pallas_kernels.simt import Buffer, Global, Machine, Shared, Value

# Enough to cover L2's latency, at the rate at which all SMs can read it together.
STREAMED_IN_FLIGHT = 6
# If more weights than L2 can hold went through it in turn, each would leave before its next use.
# So only this many try to stay.
MEGABYTES_KEPT_IN_L2 = 26
_LOADED_AT_ONCE = 16  # fragments. A store to global memory would hold up the loads after it.


class WeightMemory(NamedTuple):
    """A product's `[sets, heads, ·, ·]` weights, and room for what finds none in registers."""

    matrices: Buffer
    shared: Shared
    streamed: Buffer | None


def streamed_weights(config: Config, tiling: MatmulTiling) -> jax.ShapeDtypeStruct | None:
    """The array for the fragments that find no room on chip, with a row for each block of a group.

    The groups that have the same weights share their rows, and all write the same words to them.
    """
    problem, words = config.problem, 4 * config.streamed_fragments(tiling) * tiling.threads
    shape = problem.weight_sets * problem.heads * config.blocks, words
    return jax.ShapeDtypeStruct(shape, np.int32) if words else None


def shared_weight_words(config: Config, tiling: MatmulTiling) -> int:
    """The words of a block's weights that find no room in registers."""
    return 4 * config.shared_fragments(tiling) * tiling.threads


class ThreadWeights:
    """A thread's *fragments* of a product's weights: its four words of each `mma`'s left operand.

    They lie in registers as far as there is room, then in shared memory, and the rest stay in
    global memory. Each kind is spread evenly, so that loads hide behind other fragments' products.
    """

    def __init__(
        self,
        gpu: Machine,
        config: Config,
        tiling: MatmulTiling,
        memory: WeightMemory,
        position: Position,
        thread: Value,
    ) -> None:
        """Loads those of the `thread`-th thread that multiplies. For the others it is negative."""
        self.gpu, self.fragments = gpu, list[list[Value] | Shared | Global]()
        product, index = tiling.product, simt.maximum(thread, 0)
        rounds = product.dtype == FLOAT and config.problem.uses_tensor_cores(product)
        tiles = WeightTiles(gpu, config, tiling, memory.matrices, position, index)
        numbers = itertools.product(
            range(tiling.warp_outer_tiles), range(tiling.inner_tiles // tiling.split_k)
        )
        loads = (fragment for number in numbers for fragment in tiles.load(*number))
        places = _places(config, tiling, memory, position, index)
        while some := list(itertools.islice(loads, _LOADED_AT_ONCE)):
            for words in map(gpu.round_to_tf32, some) if rounds else some:
                if place := places.get(len(self.fragments)):
                    gpu.store(place, words, thread >= 0)
                self.fragments.append(place or words)

    def in_order(self, numbers: Sequence[int]) -> Iterator[list[Value]]:
        """The words of these fragments. The first loads from global memory start at once."""
        gpu, fragments = self.gpu, [self.fragments[number] for number in numbers]
        loads = (gpu.load(each, 4) for each in fragments if isinstance(each, Global))
        in_flight = collections.deque(itertools.islice(loads, STREAMED_IN_FLIGHT))

        def words(fragment: list[Value] | Shared | Global) -> list[Value]:
            if isinstance(fragment, Global):
                in_flight.extend(itertools.islice(loads, 1))
                return in_flight.popleft()
            return gpu.load(fragment, 4) if isinstance(fragment, Shared) else fragment

        return map(words, fragments)

    def keep(self) -> None:
        for fragment in self.fragments:
            if not isinstance(fragment, Shared | Global):
                self.gpu.keep(fragment)


def _places(
    config: Config, tiling: MatmulTiling, memory: WeightMemory, position: Position, thread: Value
) -> dict[int, Shared | Global]:
    """Where a thread keeps the fragments that aren't in its registers, by their numbers."""
    numbers, stride = range(tiling.fragments), 4 * tiling.threads
    places: dict[int, Shared | Global] = {}
    if memory.streamed:
        streamed = _evenly(numbers, config.streamed_fragments(tiling))
        kept_share = MEGABYTES_KEPT_IN_L2 / max(MEGABYTES_KEPT_IN_L2, config.streamed_megabytes)
        kept = _evenly(streamed, round(kept_share * len(streamed)))
        row = position.matrix(config) * config.blocks + position.rank
        first = memory.streamed.at(row, 4 * thread)
        for count, number in enumerate(streamed):
            place = first + count * stride
            places[number] = dataclasses.replace(place, evict_first=number not in kept)
    on_chip = [number for number in numbers if number not in places]
    shared, start = _evenly(on_chip, config.shared_fragments(tiling)), memory.shared + 4 * thread
    return places | {number: start + count * stride for count, number in enumerate(shared)}


def _evenly(numbers: Sequence[int], count: int) -> list[int]:
    return [each for index, each in enumerate(numbers) if index * count % len(numbers) < count]
