"""The recurrent weights' way on chip: XLA orders them, and each thread loads its own once."""

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.plan import TILE, Plan
from pallas_kernels.recurrence.seats import Position
from pallas_kernels.simt import Buffer, Machine, Shared, SharedMemory, Value

# A lane's four words of the left operand of one `mma`, or where they lie in shared memory.
Fragment = list[Value] | Shared


def arrange_weights(recurrent_kernel: jax.Array, plan: Plan) -> jax.Array:
    """Turns `[directions, H, gates, H]` weights into a row for each block's each fragment."""
    work = plan.work
    units = 2 if plan.schedule == "thread" else plan.tiles * TILE
    padding = (0, plan.blocks * units - work.hidden)
    weights = jnp.pad(recurrent_kernel.astype(work.dtype), [(0, 0), padding, (0, 0), padding])
    if plan.schedule == "thread":
        return weights.reshape(work.directions, -1)

    # Each block's matrix, from inner units to outer ones, has the columns of the block's gates.
    weights = weights.reshape(work.directions, -1, work.gates, plan.blocks, units)
    weights = jnp.einsum("dhgbu->dbhgu" if work.backward else "dhgbu->dbguh", weights)
    weights = weights.reshape(-1, plan.outer_tiles * TILE, plan.inner_tiles * TILE)
    unused = plan.warp_outer_tiles * plan.groups - plan.outer_tiles
    weights = jnp.pad(weights, [(0, 0), (0, unused * TILE), (0, 0)])

    # Of its outer tile o and inner tile i, lane (g, q) of the warp of group G and split s takes the
    # outer units 2g + r and the four inner units from 4q: w mmas of k words of e elements.
    outer = plan.warp_outer_tiles, plan.groups, 8, 2
    inner = plan.splits, plan.inner_tiles // plan.splits, 4, work.pair_words, 2, -1
    weights = jnp.einsum("boGgrsiqwke->boiwGsgqkre", weights.reshape(len(weights), *outer, *inner))
    return weights.reshape(len(weights) * plan.fragments, -1)


def load_fragments(
    gpu: Machine, plan: Plan, memory: SharedMemory, weights: Buffer, position: Position, rank: Value
) -> list[Fragment]:
    """The weights of the `rank`-th multiplying thread. The others have negative ranks."""
    dtype, threads, index = plan.work.dtype, plan.multiplying_threads, jnp.maximum(rank, 0)
    first = (position.direction * plan.blocks + position.member) * plan.fragments
    spare = memory.reserve(4 * plan.shared_fragments * threads) + 4 * index
    fragments: list[Fragment] = []
    for number in range(plan.fragments):
        words = gpu.load(weights.at(first + number, index * (16 // dtype.itemsize)), 4)
        words = gpu.round_to_tf32(words) if dtype == jnp.float32 else words
        # Spread evenly, the loads from shared memory hide behind the other fragments' products.
        if number * plan.shared_fragments % plan.fragments < plan.shared_fragments:
            gpu.store(spare, words, rank >= 0)
            fragments.append(spare)
            spare += 4 * threads
        else:
            fragments.append(words)
    return fragments
