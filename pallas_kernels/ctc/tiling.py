"""How the work is cut up, the rule that chooses it, and the sizes that don't fit."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.simt import SHARED_WORDS, WARP

_MOST_BLOCKS = 4  # a cluster has at most 8 blocks, and holds both halves of a row
_MOST_WARPS = 16  # in a block, which leaves each thread 128 registers
_SCHEDULERS = 4  # in an SM: up to this many warps run without taking turns
_RING_WORDS = SHARED_WORDS * 7 // 8  # the rest is for the relays

# (states, chunk, longest chain), best first. One state a thread has the shortest frames, four have
# the fewest instructions, and the last two give up speed to fit in registers and shared memory.
_CHOICES = ((1, 8, 16), (4, 8, 32), (4, 4, 64), (16, 1, 64))


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The shape of all three launches. It ignores B and T, so a row's bits don't depend on them.

    Attributes:
        states: Consecutive lattice states in one thread.
        chunk: Frames between two meetings of neighbouring warps.
        warps: Warps of one block that hold states.
        blocks: Blocks that share half a row.
        vector: Logits in one load, in the kernels that read whole frames.
        loads: Loads that a thread of those kernels has in flight.
    """

    states: int
    chunk: int
    warps: int
    blocks: int
    vector: int
    loads: int

    def __post_init__(self) -> None:
        if not (
            self.states in (1, 2, 4, 8, 16)
            and 1 <= self.chunk <= 16
            and 1 <= self.warps <= _MOST_WARPS
            and 1 <= self.blocks <= _MOST_BLOCKS
            and self.vector in (1, 2, 4, 8)
            and self.loads >= 1
            and self.ring >= 2
        ):
            raise ValueError(f"The CTC kernels can't run with {self}.")

    @classmethod
    def choose(cls, classes: int, labels: int, dtype: DTypeLike) -> Self:
        """The tiling for V = `classes` and N = `labels`."""
        vector = math.gcd(classes, 16 // np.dtype(dtype).itemsize)  # keeps every frame aligned
        while vector > 1 and classes <= WARP * vector // 2:  # and most lanes busy
            vector //= 2
        tiles = math.ceil(classes / (WARP * min(32, 16 * vector)))
        loads = math.ceil(classes / (tiles * WARP * vector))

        for states, chunk, longest in _CHOICES:
            overlap = math.ceil(chunk / states) * states
            chain = max(1, math.ceil((labels + 1 - overlap) / (WARP * states - overlap)))
            if chain <= longest:
                blocks = min(_MOST_BLOCKS, math.ceil(chain / _SCHEDULERS))
                return cls(states, chunk, math.ceil(chain / blocks), blocks, vector, loads)
        raise ValueError(f"The CTC kernels take up to {MOST_LABELS} labels, not {labels}.")

    @property
    def chain(self) -> int:
        """Warps that share half a row."""
        return self.warps * self.blocks

    @property
    def halo(self) -> int:
        """Lanes that a warp has in common with the next: a path moves one state a frame."""
        return math.ceil(self.chunk / self.states)

    @property
    def lanes(self) -> int:
        """Lanes of the chain, not counting any twice."""
        return self.chain * (WARP - self.halo) + self.halo

    @property
    def width(self) -> int:
        """States of the chain, of which N labels need N + 1."""
        return self.lanes * self.states

    @property
    def ring(self) -> int:
        """Chunks of shares that a block keeps in shared memory."""
        return min(4, _RING_WORDS // (self.chunk * self.warps * WARP * 2 * self.states))

    @property
    def tile(self) -> int:
        """Classes that a warp reads at once."""
        return WARP * self.vector * self.loads


MOST_LABELS = Tiling(*_CHOICES[-1][:2], _MOST_WARPS, _MOST_BLOCKS, vector=1, loads=1).width - 1
_MOST_INDICES = 2**28  # of frames or of classes, so that rows and strides stay in 32 bits


def unsupported_reason(shape: tuple[int, ...], labels: int, dtype: DTypeLike) -> str | None:
    """Why the kernels can't take logits of this `[B, T, V]` shape and type, or None."""
    batch, frames, classes = shape
    if np.dtype(dtype) not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"the kernel takes float32, bfloat16 or float16 logits, not {np.dtype(dtype).name}"
    if labels > MOST_LABELS:
        return f"the kernel takes up to {MOST_LABELS} labels a row, not {labels}"
    if max(batch * frames, classes) >= _MOST_INDICES:
        return f"the kernel takes B * T and V below {_MOST_INDICES}, not logits {list(shape)}"
    return None
