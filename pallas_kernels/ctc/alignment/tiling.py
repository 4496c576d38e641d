"""How an alignment is cut into segments of frames and windows of states, and what doesn't fit."""

import dataclasses
import math

import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.simt import WARPGROUP

CHUNK = 16  # frames whose scores are fetched together, and whose back-pointers fill a word
STATE_WORDS = 4  # in a checkpoint: the whole part and the fraction of a blank, then of a label

_MOST_THREADS = 512  # in a block, which leaves each 128 registers
_MOST_INDICES = 2**28  # of frames, classes or labels, so that rows and columns stay in 32 bits


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The shape of an alignment's launches. The path doesn't depend on it, and every GPU has room.

    Attributes:
        segment: Frames from one checkpoint to the next.
        most_threads: The widest window of states that one block advances.
        checkpoint_bytes: Beyond this, checkpoints are kept a group at a time and computed twice.
    """

    segment: int = 240  # so that a window of 256 states holds every path through it
    most_threads: int = _MOST_THREADS
    checkpoint_bytes: int = 2**30

    def __post_init__(self) -> None:
        if not (
            self.segment in range(CHUNK, self.most_threads, CHUNK)
            and self.most_threads in range(WARPGROUP, _MOST_THREADS + 1, WARPGROUP)
        ):
            raise ValueError(f"The alignment kernels can't run with {self}.")

    def threads(self, labels: int) -> int:
        """The window of a block that advances a row of N = `labels`, which has N + 1 states."""
        return min(_threads_for(labels + 1), self.most_threads)

    def backtrace_threads(self, labels: int) -> int:
        """The window of the backtrace: a path spells at most one label a frame."""
        return _threads_for(min(labels, self.segment) + 1)

    @property
    def stride(self) -> int:
        """States from one block's window to the next. They overlap by a halo, a segment wide."""
        return self.most_threads - self.segment

    def blocks(self, labels: int) -> int:
        """Blocks that advance one row."""
        return 1 + max(0, math.ceil((labels + 1 - self.most_threads) / self.stride))

    def width(self, labels: int) -> int:
        """States in one row of a checkpoint."""
        return self.threads(labels) + (self.blocks(labels) - 1) * self.stride

    def groups(self, batch: int, frames: int, labels: int) -> tuple[int, int]:
        """How many groups of segments there are, and how many segments each has."""
        segments = frames // self.segment + 1  # a path ends on a frame of padding
        size = segments * batch * self.width(labels) * STATE_WORDS * 4
        # Each group keeps a checkpoint too, so more groups than the square root save nothing.
        groups = min(math.ceil(size / self.checkpoint_bytes), math.isqrt(segments))
        return groups, math.ceil(segments / groups)


def _threads_for(states: int) -> int:
    return math.ceil(states / WARPGROUP) * WARPGROUP


def unsupported_reason(shape: tuple[int, ...], labels: int, dtype: DTypeLike) -> str | None:
    """Why the kernels can't take scores of this `[B, T, V]` shape and type, or None."""
    batch, frames, classes = shape
    if np.dtype(dtype) != np.float32:
        return f"the kernel computes in float32, not in {np.dtype(dtype).name}"
    if max(batch * frames, classes, labels) >= _MOST_INDICES:
        return (
            f"the kernel takes B * T, V and N below {_MOST_INDICES}, not logits {list(shape)} "
            f"with {labels} labels"
        )
    return None
