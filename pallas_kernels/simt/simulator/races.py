"""Finds races between warps in shared memory, which running in lockstep would hide.

Each warp has a vector clock: for every warp of its cluster, the latest epoch that it knows to be
over. A warp starts a new epoch whenever it signals to others. Two accesses to a word, of which one
is a write, race unless the later one's warp knows of the earlier one's epoch.

Races between the lanes of one warp, and races in global memory, go unseen.
"""

import numpy as np

from pallas_kernels.simt.grid import Grid
from pallas_kernels.simt.machine import WARP
from pallas_kernels.simt.simulator.faults import forbid


class Races:
    """Threads are counted through the grid. `words` has a row for each, counted likewise."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._block_warps = grid, grid.threads // WARP
        self._cluster_warps = grid.cluster * self._block_warps
        clocks = np.eye(self._cluster_warps, dtype=np.int32)
        self._clocks = np.tile(clocks, (grid.blocks // grid.cluster, 1))
        self._signals: dict[int, np.ndarray] = {}  # the clock of each barrier
        words = grid.blocks * grid.shared_words
        self._writer, self._written_at = np.zeros((2, words), np.int32)
        self._read_at = np.zeros((words, self._block_warps), np.int32)

    def unseen(self, threads: np.ndarray, words: np.ndarray) -> np.ndarray:
        """Whether each word was last written by a warp that the thread hasn't waited for."""
        return self._written_at[words] > self._clocks[threads[:, None] // WARP, self._writer[words]]

    def read(self, threads: np.ndarray, words: np.ndarray) -> None:
        """Notes reads of the threads' own blocks' words."""
        warps = threads[:, None] // WARP
        epochs = self._clocks[warps, warps % self._cluster_warps]
        self._read_at[words, warps % self._block_warps] = epochs

    def write(self, threads: np.ndarray, words: np.ndarray) -> None:
        """Notes writes, and raises if they race."""
        warps, (blocks, offsets) = threads // WARP, np.divmod(words, self._grid.shared_words)
        clocks = self._clocks.reshape(len(self._clocks), self._grid.cluster, self._block_warps)
        known = clocks[warps, blocks[:, 0] % self._grid.cluster]
        deed = "races to write shared word {}, which another warp "
        forbid(self._read_at[words] > known[:, None], threads, deed + "reads", offsets)
        forbid(self.unseen(threads, words), threads, deed + "writes", offsets)
        writers = warps[:, None] % self._cluster_warps
        self._writer[words] = writers
        self._written_at[words] = self._clocks[warps[:, None], writers]
        forbid(self._writer[words] != writers, threads, deed + "writes", offsets)

    def synchronize(self, threads: np.ndarray, size: int) -> None:
        """Orders each whole group of `size` threads."""
        warps = threads[::WARP].reshape(-1, size // WARP) // WARP
        self._clocks[warps] = self._clocks[warps].max(axis=1, keepdims=True)
        self._clocks[warps, warps % self._cluster_warps] += 1

    def release(self, threads: np.ndarray, barriers: np.ndarray) -> None:
        """Orders what the threads have done before the end of any later wait at their barriers."""
        warps = threads // WARP
        for warp, barrier in set(zip(warps.tolist(), barriers.tolist(), strict=True)):
            self._signals[barrier] = np.maximum(self._signals.get(barrier, 0), self._clocks[warp])
        self._clocks[warps, warps % self._cluster_warps] += 1

    def acquire(self, threads: np.ndarray, barriers: np.ndarray) -> None:
        for warp, barrier in set(zip((threads // WARP).tolist(), barriers.tolist(), strict=True)):
            self._clocks[warp] = np.maximum(self._clocks[warp], self._signals[barrier])
