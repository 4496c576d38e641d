"""The shared memory of every block, with its barriers and the copies in flight.

A copy moves its data at once, but its target is out of bounds to all until it has been waited for.
Copies belong to *queues*, which finish in numbered batches: each thread has a queue of groups, and
each barrier has one of phases.
"""

import numpy as np

from pallas_kernels.simt.grid import Grid
from pallas_kernels.simt.simulator.faults import forbid
from pallas_kernels.simt.simulator.races import Races

UNDEFINED = -1  # a NaN in every float type


class SharedState:
    """Threads and words are counted through the grid, and a barrier is named by its first word."""

    def __init__(self, grid: Grid) -> None:
        threads, words = grid.blocks * grid.threads, grid.blocks * grid.shared_words
        self.races, self._block_words = Races(grid), grid.shared_words
        self._values = np.full(words, UNDEFINED, np.int32)
        self._queue, self._due = np.zeros((2, words), np.int32)  # of each word's latest copy
        self._finished = np.zeros(words + threads, np.int32)  # batches of each queue
        self._first_thread_queue, self._groups = words, np.zeros(threads, np.int32)
        # A word that is no barrier has no arrivals.
        self._arrivals, self._expects, self._missing = np.zeros((3, words), np.int32)

    def read(self, threads: np.ndarray, words: np.ndarray) -> np.ndarray:
        self._check_arrived(threads, words, "reads")
        unseen = self.races.unseen(threads, words)
        self._forbid(unseen, threads, words, "races to read {}, which another warp writes")
        self.races.read(threads, words)
        return self._values[words]

    def write(self, threads: np.ndarray, words: np.ndarray, values: np.ndarray) -> None:
        self._check_arrived(threads, words, "writes")
        self.races.write(threads, words)
        self._values[words], self._queue[words], self._due[words] = values, 0, 0

    def add(self, threads: np.ndarray, words: np.ndarray, amounts: np.ndarray) -> None:
        """Atomic additions don't race with each other, so they count as reads."""
        self.read(threads, words)
        np.add.at(self._values, words, amounts)

    def copy(self, threads: np.ndarray, words: np.ndarray, values: np.ndarray) -> None:
        self.write(threads, words, values)
        self._queue[words] = self._first_thread_queue + threads[:, None]
        self._due[words] = self._groups[threads, None] + 1

    def commit_copies(self, threads: np.ndarray) -> None:
        self._groups[threads] += 1

    def wait_for_copies(self, threads: np.ndarray, pending: int) -> None:
        queues = self._first_thread_queue + threads
        self._finished[queues] = np.maximum(self._finished[queues], self._groups[threads] - pending)

    def init_barrier(self, threads: np.ndarray, words: np.ndarray, arrivals: int) -> None:
        self.write(threads, words, np.zeros_like(words))
        self._arrivals[words[:, 0]] = arrivals

    def expect(self, threads: np.ndarray, barriers: np.ndarray, words: int) -> None:
        self._count(threads, barriers, words)
        np.add.at(self._expects, barriers, 1)

    def deliver(
        self, threads: np.ndarray, words: np.ndarray, values: np.ndarray, barriers: np.ndarray
    ) -> None:
        """A write that is counted by a barrier."""
        self.write(threads, words, values)
        self._queue[words], self._due[words] = barriers[:, None], self._finished[barriers, None] + 1
        self._count(threads, barriers, -words.shape[1])

    def wait(self, threads: np.ndarray, barriers: np.ndarray, phases: np.ndarray) -> None:
        self._check_barriers(threads, barriers)
        current, expects, missing = (
            array[barriers] for array in (self._finished, self._expects, self._missing)
        )
        ending, deed = phases == current, "waits for phase {} of a barrier that "
        wrong = ~ending & (phases != current - 1) | (phases < 0)
        forbid(wrong, threads, deed + "is in phase {}", phases, current)
        miscounted = ending & (expects != self._arrivals[barriers])
        forbid(miscounted, threads, deed + "had {} calls of expect_tx", phases, expects)
        forbid(ending & (missing > 0), threads, deed + "got {} words too few", phases, missing)
        forbid(ending & (missing < 0), threads, deed + "got {} words too many", phases, -missing)
        self._finished[barriers[ending]] += 1
        self._expects[barriers[ending]] = 0
        self.races.acquire(threads, barriers)

    def _count(self, threads: np.ndarray, barriers: np.ndarray, words: int) -> None:
        self._check_barriers(threads, barriers)
        np.add.at(self._missing, barriers, words)
        self.races.release(threads, barriers)

    def _check_barriers(self, threads: np.ndarray, barriers: np.ndarray) -> None:
        wrong = self.races.unseen(threads, barriers[:, None])[:, 0]
        wrong |= self._arrivals[barriers] == 0
        self._forbid(wrong, threads, barriers, "uses {} as a barrier before it knows it to be one")

    def _check_arrived(self, threads: np.ndarray, words: np.ndarray, verb: str) -> None:
        in_flight = self._finished[self._queue[words]] < self._due[words]
        self._forbid(in_flight, threads, words, verb + " {} before waiting for the copy to it")

    def _forbid(self, wrong: np.ndarray, threads: np.ndarray, words: np.ndarray, deed: str) -> None:
        if wrong.any():
            forbid(wrong, threads, deed.format("shared word {}"), words % self._block_words)
