"""What every schedule owns: its candidates, its memory, its cost and its launch."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import ClassVar, Self

import jax

from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.problem import Problem
from pallas_kernels.recurrence.time_loop import Arrays, Kernel
from pallas_kernels.simt import Grid


@dataclasses.dataclass(frozen=True)
class Schedule(abc.ABC):
    """A way to take a problem through time, with one tiling."""

    name: ClassVar[str]

    config: Config

    @classmethod
    @abc.abstractmethod
    def candidates(cls, problem: Problem) -> Iterator[Self]:
        """The tilings worth comparing. Each `fits`."""

    @property
    @abc.abstractmethod
    def grid(self) -> Grid:
        """The shape of its launch."""

    @abc.abstractmethod
    def nanoseconds(self) -> float:
        """About how long a step of the whole batch takes. See `costs.py`."""

    @abc.abstractmethod
    def launch(
        self, kernel: Kernel, recurrent_kernel: jax.Array, steps: int, arrays: Arrays
    ) -> Arrays:
        """Takes `steps` matmuls by the `[directions, H, gates, H]` weights, each before a step."""

    def fits(self) -> bool:
        """Whether the target can launch it, and keep all blocks that wait for others resident."""
        return self.grid.fits(self.config.problem.target)

    def _grid(self, shared_words: int, cluster: int = 1) -> Grid:
        config = self.config
        name = "recurrence_backward" if config.problem.backward else "recurrence_forward"
        blocks = config.block_groups * config.blocks
        return Grid(name, blocks, config.threads, shared_words, cluster)
