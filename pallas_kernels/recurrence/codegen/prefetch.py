"""Each step's inputs, fetched several steps ahead.

A thread copies its own inputs into its own places in a ring in shared memory, and is the only one
to read them, so no thread waits for another here.
"""

import itertools
from collections.abc import Mapping, Sequence

from pallas_kernels.recurrence.codegen.arithmetic import Share
from pallas_kernels.recurrence.codegen.step_range import StepRange
from pallas_kernels.recurrence.codegen.thread_tile import Buffers, ThreadTile
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.kernel import Slot
from pallas_kernels.simt import Machine, Shared, Value


def ring_words(config: Config) -> int:
    return config.prefetch * config.rows_per_thread * config.problem.input_words * _lanes(config)


def _lanes(config: Config) -> int:
    """Places side by side. A multiple of four keeps those of several words aligned."""
    return config.unit_threads + -config.unit_threads % 4


class Prefetcher:
    """Walks `[B, T, ...]` arrays in a kernel's order of time.

    `leads` has the slices to fetch. Turn t of the ring holds step `t + lead` of each.
    """

    def __init__(
        self,
        gpu: Machine,
        ring: Shared,
        tiles: Sequence[ThreadTile],
        step_range: StepRange,
        buffers: Buffers,
        leads: Mapping[Slot, int],
    ) -> None:
        self.gpu, self.config, self.ring, self.tiles = gpu, tiles[0].config, ring, tiles
        self.step_range, self.buffers, self.leads = step_range, buffers, leads
        starts = itertools.accumulate((slot.words for slot in leads), initial=0)
        self._starts = dict(zip(leads, starts, strict=False))
        gpu.loop(self.config.prefetch, lambda turn, _: self._fetch(turn), None)

    def wait(self) -> None:
        """Waits for the next turn's inputs. Call it, and then `refill`, once for each turn."""
        self.gpu.wait_for_copies(self.config.prefetch - 1)

    def refill(self, turn: Value) -> None:
        """Starts to fetch into the places of a turn that has been read."""
        self._fetch(turn + self.config.prefetch)

    def read(self, turn: Value, index: int, slot: Slot) -> Share:
        tile = self.tiles[index]
        words = self.gpu.load(self._place(turn, index, slot), slot.words, tile.present)
        return tile.decode(slot, words)

    def _fetch(self, turn: Value) -> None:
        for index, tile in enumerate(self.tiles):
            for lead in sorted(set(self.leads.values())):
                row, due = (
                    self.step_range.row(tile, turn + lead),
                    turn < self.step_range.steps - lead,
                )
                for slot in (slot for slot in self.leads if self.leads[slot] == lead):
                    source = tile.address(self.buffers, slot, row)
                    wanted = tile.units[slot.width].stored & due
                    self.gpu.copy_async(self._place(turn, index, slot), source, slot.words, wanted)
        self.gpu.commit_copies()

    def _place(self, turn: Value, index: int, slot: Slot) -> Shared:
        config, lanes = self.config, _lanes(self.config)
        row_words = config.problem.input_words * lanes
        start = (turn & (config.prefetch - 1)) * (config.rows_per_thread * row_words)
        own = start + slot.words * self.gpu.thread
        return self.ring + own + (index * row_words + self._starts[slot] * lanes)
