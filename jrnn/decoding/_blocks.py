"""Outside `jit`, a search reads its frames in blocks of one size, so that it is compiled once."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FRAMES = 32  # in a block


def takes_blocks(arguments: Any) -> bool:
    """Whether all the arrays are concrete, and can be cut without regard to a mesh."""
    return not any(
        isinstance(leaf, jax.core.Tracer) or jax.typeof(leaf).sharding.mesh.explicit_axes
        for leaf in jax.tree.leaves(arguments)
    )


def blocks(frames: Array, lengths: Array) -> Iterator[tuple[Array, Array]]:
    """One or more blocks of `frames [..., T, D]`, each with the rows' lengths in it."""
    steps = frames.shape[-2]
    starts = range(0, max(steps, 1), _FRAMES)
    padding = [(0, 0, 0)] * frames.ndim
    padding[-2] = 0, len(starts) * _FRAMES - steps, 0
    frames = lax.pad(frames, np.zeros((), frames.dtype), padding)
    return (_block(frames, lengths, np.int32(start)) for start in starts)


def rounded_up(steps: int) -> int:
    """The frames in the fewest blocks that hold `steps`, if their number is a power of two."""
    return max(_FRAMES, 1 << (steps - 1).bit_length())


@jax.jit
def _block(frames: Array, lengths: Array, start: Array) -> tuple[Array, Array]:
    block = lax.dynamic_slice_in_dim(frames, start, _FRAMES, axis=frames.ndim - 2)
    return block, jnp.clip(lengths - start, 0, _FRAMES)
