"""The recurrent weights' way on chip: XLA orders them, and each thread loads its own once."""

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.config import TILE, Config
from pallas_kernels.recurrence.thread_tile import Position
from pallas_kernels.simt import Buffer, Machine, Shared, Value

# A lane's four words of the left operand of one `mma`, or where they lie in shared memory.
Fragment = list[Value] | Shared


def arrange_weights(recurrent_kernel: jax.Array, config: Config) -> jax.Array:
    """Turns `[directions, H, gates, H]` weights into a row for each block's each fragment."""
    problem = config.problem
    units = config.unit_tiles * TILE
    padding = (0, config.blocks * units - problem.hidden)
    weights = jnp.pad(recurrent_kernel, [(0, 0), padding, (0, 0), padding])

    # Each block's matrix, from inner units to outer ones, has the columns of the block's gates.
    weights = weights.reshape(problem.directions, -1, problem.gates, config.blocks, units)
    weights = jnp.einsum("dhgbu->dbhgu" if problem.backward else "dhgbu->dbguh", weights)
    weights = weights.reshape(-1, config.outer_tiles * TILE, config.inner_tiles * TILE)
    unused = config.warp_outer_tiles * config.outer_splits - config.outer_tiles
    weights = jnp.pad(weights, [(0, 0), (0, unused * TILE), (0, 0)])

    # Of its outer tile o and inner tile i, lane (g, q) of the warp of splits G and s takes the
    # outer units 2g + r and the four inner units from 4q: w mmas of k words of e elements.
    outer = config.warp_outer_tiles, config.outer_splits, 8, 2
    inner = config.split_k, config.inner_tiles // config.split_k, 4, problem.pair_words, 2, -1
    weights = jnp.einsum("boGgrsiqwke->boiwGsgqkre", weights.reshape(len(weights), *outer, *inner))
    return weights.reshape(len(weights) * config.fragments, -1)


def shared_weight_words(config: Config) -> int:
    """The words of a block's weights that find no room in registers."""
    return 4 * config.shared_fragments * config.matmul_threads


def load_fragments(
    gpu: Machine, config: Config, weights: Buffer, spare: Shared, position: Position, thread: Value
) -> list[Fragment]:
    """The weights of the `thread`-th thread that multiplies. For the others it is negative."""
    dtype, threads, index = config.problem.dtype, config.matmul_threads, jnp.maximum(thread, 0)
    first = (position.direction * config.blocks + position.rank) * config.fragments
    spare += 4 * index
    fragments: list[Fragment] = []
    for number in range(config.fragments):
        words = gpu.load(weights.at(first + number, index * (16 // dtype.itemsize)), 4)
        words = gpu.round_to_tf32(words) if dtype == jnp.float32 else words
        # Spread evenly, the loads from shared memory hide behind the other fragments' products.
        if number * config.shared_fragments % config.fragments < config.shared_fragments:
            gpu.store(spare, words, thread >= 0)
            fragments.append(spare)
            spare += 4 * threads
        else:
            fragments.append(words)
    return fragments
