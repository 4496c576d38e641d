"""Each step's inputs, fetched several steps ahead.

A thread copies its own inputs into its own slots of a ring in shared memory, and is the only one to
read them, so no thread waits for another here.
"""

from collections.abc import Sequence

import jax.numpy as jnp

from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.pairs import Pair
from pallas_kernels.recurrence.thread_tile import (
    REAL,
    ThreadTile,
    count_slices,
    pair_words,
    time_order,
)
from pallas_kernels.simt import Buffer, Machine, Shared, Value


def ring_words(config: Config) -> int:
    return config.stages * config.rows_per_thread * config.problem.input_words * _lanes(config)


def _lanes(config: Config) -> int:
    """Slots side by side. An even number keeps those of two words aligned."""
    return config.gate_threads + config.gate_threads % 2


class Prefetcher:
    """Walks `[B, T, ...]` arrays in a kernel's order of time."""

    def __init__(
        self,
        gpu: Machine,
        config: Config,
        ring: Shared,
        tiles: Sequence[ThreadTile],
        sources: Sequence[Buffer],
        flags: Buffer | None,
        descending: Sequence[bool],
    ) -> None:
        self.gpu, self.config, self.tiles, self.flags = gpu, config, tiles, flags
        self.steps = sources[0].shape[1]
        self.sources = [(source, count_slices(config, source)) for source in sources]
        self.first, self.stride = time_order(tiles[0], descending, self.steps)

        self.ring, self.lanes = ring, _lanes(config)
        self.row_words = config.problem.input_words * self.lanes
        gpu.loop(config.stages - 1, lambda step, _: self._fetch(step), None)

    def row(self, tile: ThreadTile, step: Value) -> Value:
        """The row that holds a tile's `step`-th step."""
        return tile.batch_row * self.steps + self.first + step * self.stride

    def read(self, step: Value) -> list[tuple[Value, list[list[Pair]]]]:
        """For each tile, the step's flags and each source's slices. Call it once for each step."""
        self.gpu.wait_for_copies(self.config.stages - 2)
        inputs = []
        for index, tile in enumerate(self.tiles):
            slots = _Slots(self, step, index)
            slices = [
                [self._load(tile, slots, source) for _ in range(count)]
                for source, count in self.sources
            ]
            flags = jnp.int32(REAL)
            if self.flags is not None:
                [flags] = self.gpu.load(slots.take(1), where=tile.present)
            inputs.append((flags, slices))
        self._fetch(step + (self.config.stages - 1))
        return inputs

    def _load(self, tile: ThreadTile, slots: "_Slots", source: Buffer) -> Pair:
        words = pair_words(source)
        return self.gpu.unpack(self.gpu.load(slots.take(words), words, tile.present), source.dtype)

    def _fetch(self, step: Value) -> None:
        for index, tile in enumerate(self.tiles):
            slots, row = _Slots(self, step, index), self.row(tile, step)
            wanted = tile.valid & (step < self.steps)
            for source, count in self.sources:
                words = pair_words(source)
                for number in range(count):
                    address = tile.address(source, row, number)
                    self.gpu.copy_async(slots.take(words), address, words, wanted)
            if self.flags is not None:
                self.gpu.copy_async(slots.take(1), self.flags.at(row, tile.direction), 1, wanted)
        self.gpu.commit_copies()


class _Slots:
    """Hands out one thread's slots for one row of one step, in order."""

    def __init__(self, prefetcher: Prefetcher, step: Value, index: int) -> None:
        config, self.prefetcher = prefetcher.config, prefetcher
        stage = (step & (config.stages - 1)) * (config.rows_per_thread * prefetcher.row_words)
        self.next = prefetcher.ring + stage + index * prefetcher.row_words

    def take(self, words: int) -> Shared:
        slot = self.next + words * self.prefetcher.gpu.thread
        self.next += words * self.prefetcher.lanes
        return slot
