"""How the work is cut up, the rule that chooses it, and the sizes that don't fit."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.lattice.chain import ChainShape
from pallas_kernels.lattice.logits import TileShape
from pallas_kernels.simt import WARP
from pallas_kernels.target import current_target

_USUAL_BLOCKS = 4  # for half a row, so that both halves fit in a cluster of 8
_MOST_WARPS = 16  # in a block, which leaves each thread 128 registers
_MOST_INDICES = 2**28  # of frames or of classes, so that rows and strides stay in 32 bits
_SCHEDULERS = 4  # in an SM: up to this many warps run without taking turns

# (states, chunk, longest chain), best first. One state a thread has the shortest frames, four have
# the fewest instructions, and the last two give up speed to fit in registers and shared memory.
_CHOICES = ((1, 8, 16), (4, 8, 32), (4, 4, 64), (16, 1, 64))


@dataclasses.dataclass(frozen=True)
class Tiling(TileShape, ChainShape):
    """The shape of all three launches. It ignores B and T, so a row's bits don't depend on them."""

    def __post_init__(self) -> None:
        if not (
            self.states in (1, 2, 4, 8, 16)
            and 1 <= self.chunk <= 16
            and 1 <= self.warps <= _MOST_WARPS
            and self.blocks >= 1
            and self.vector in (1, 2, 4, 8)
            and self.loads >= 1
        ):
            raise ValueError(f"The CTC kernels can't run with {self}.")

    @classmethod
    def choose(cls, classes: int, labels: int, dtype: DTypeLike) -> Self:
        """The tiling for V = `classes` and N = `labels`, on the current target."""
        tile = TileShape.for_frames(classes, dtype)
        for states, chunk, longest in _CHOICES:
            overlap = math.ceil(chunk / states) * states
            chain = max(1, math.ceil((labels + 1 - overlap) / (WARP * states - overlap)))
            most_warps, most_blocks = _limits(states, chunk)
            if chain <= min(longest, most_warps * most_blocks):
                blocks = min(_USUAL_BLOCKS, most_blocks, math.ceil(chain / _SCHEDULERS))
                blocks = max(blocks, math.ceil(chain / most_warps))
                warps = math.ceil(chain / blocks)
                return cls(states, chunk, warps, blocks, tile.vector, tile.loads)
        raise ValueError(f"The CTC kernels take up to {most_labels()} labels, not {labels}.")

    @property
    def chunk_words(self) -> int:
        """The size of a block's shares for one chunk."""
        return self.chunk * self.warps * WARP * 2 * self.states

    @property
    def ring(self) -> int:
        """Chunks of shares that a block keeps in shared memory."""
        return min(4, _ring_words() // self.chunk_words)

    def fits(self) -> bool:
        """Whether the current target has room for it, with all of a row's blocks resident."""
        most_warps, most_blocks = _limits(self.states, self.chunk)
        return self.warps <= most_warps and self.blocks <= most_blocks


def _ring_words() -> int:
    return current_target().shared_words * 7 // 8  # the rest is for the halo exchange


def _limits(states: int, chunk: int) -> tuple[int, int]:
    """The most warps in a block and the most blocks for half a row, on the current target."""
    two_chunks = 2 * chunk * WARP * 2 * states
    return min(_MOST_WARPS, _ring_words() // two_chunks), current_target().sms // 2


def most_labels() -> int:
    """The longest row of labels. Only a GPU with very few SMs lowers it."""
    states, chunk, longest = _CHOICES[-1]
    chain = min(longest, math.prod(_limits(states, chunk)))
    return (chain * (WARP - 1) + 1) * states - 1  # with a halo of one lane


def unsupported_reason(shape: tuple[int, ...], labels: int, dtype: DTypeLike) -> str | None:
    """Why the kernels can't take logits of this `[B, T, V]` shape and type, or None."""
    batch, frames, classes = shape
    if np.dtype(dtype) not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"the kernel takes float32, bfloat16 or float16 logits, not {np.dtype(dtype).name}"
    if current_target().sms < 2:
        return "the kernel needs two SMs, and this GPU has one"
    if labels > most_labels():
        return f"the kernel takes up to {most_labels()} labels a row, not {labels}"
    if max(batch * frames, classes) >= _MOST_INDICES:
        return f"the kernel takes B * T and V below {_MOST_INDICES}, not logits {list(shape)}"
    return None
