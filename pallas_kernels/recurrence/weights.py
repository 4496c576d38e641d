"""The weights' way on chip: XLA orders them, and each thread loads its own once."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.expression import FLOAT
from pallas_kernels.recurrence.matmul_tiling import TILE, MatmulTiling
from pallas_kernels.recurrence.program import padded_width
from pallas_kernels.recurrence.thread_tile import Position
from pallas_kernels.simt import Buffer, Machine, Shared, Value

# A lane's four words of the left operand of one `mma`, or where they lie in shared memory.
Fragment = list[Value] | Shared


def arrange_weights(matrices: jax.Array, config: Config, tiling: MatmulTiling) -> jax.Array:
    """Turns a product's `[sets, sides, ·, ·]` weights into a row for each block's each fragment."""
    product = tiling.product
    weights = matrices.reshape(-1, *matrices.shape[2:])
    weights = weights.mT if product.transposed else weights

    # Each block's matrix, from inner units to outer ones.
    weights = _by_block(weights, product.outer, config)
    if tiling.scatters:
        weights = weights.reshape(*weights.shape[:2], -1).mT
        weights = _by_block(weights, product.inner, config).swapaxes(1, 2)
    else:
        weights = _by_slice(jnp.moveaxis(weights, 1, -1), product.inner, config)
    weights = weights[..., : tiling.inner_tiles * TILE].reshape(
        -1, weights.shape[2], tiling.inner_tiles * TILE
    )
    unused = tiling.warp_outer_tiles * tiling.outer_splits - tiling.outer_tiles
    weights = jnp.pad(weights, [(0, 0), (0, unused * TILE), (0, 0)])

    # Of its outer tile o and inner tile i, lane (g, q) of the warp of splits G and s takes the
    # outer units 2g + r and the four inner units from 4q: w mmas of k words of e elements.
    outer = tiling.warp_outer_tiles, tiling.outer_splits, 8, 2
    inner = tiling.split_k, tiling.inner_tiles // tiling.split_k, 4, tiling.pair_words, 2, -1
    weights = jnp.einsum("boGgrsiqwke->boiwGsgqkre", weights.reshape(len(weights), *outer, *inner))
    return weights.reshape(len(weights) * tiling.fragments, -1)


def _by_block(array: jax.Array, widths: Sequence[int], config: Config) -> jax.Array:
    """The last axis, which holds slices, as `[blocks, each block's units of every slice]`."""
    runs = [run.swapaxes(-2, -3) for run in _runs(array, widths, config)]
    return jnp.concatenate([run.reshape(*run.shape[:-2], -1) for run in runs], axis=-1)


def _by_slice(array: jax.Array, widths: Sequence[int], config: Config) -> jax.Array:
    """The last axis, with each slice as long as all the blocks' tiles of it."""
    runs = _runs(array, widths, config)
    return jnp.concatenate([run.reshape(*run.shape[:-3], -1) for run in runs], axis=-1)


def _runs(array: jax.Array, widths: Sequence[int], config: Config) -> Iterator[jax.Array]:
    """Each run of equally wide slices, as `[..., slices, blocks, units]`."""
    start = 0
    for width, run in itertools.groupby(widths):
        count, given = len(list(run)), padded_width(width, config.problem.alignment)
        part = array[..., start : (start := start + count * given)]
        part = part.reshape(*part.shape[:-1], count, given)
        padding = config.blocks * config.tiles(width) * TILE - given
        part = jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, padding)])
        yield part.reshape(*part.shape[:-1], config.blocks, -1)


def shared_weight_words(config: Config, tiling: MatmulTiling) -> int:
    """The words of a block's weights that find no room in registers."""
    return 4 * config.shared_fragments(tiling) * tiling.threads


def load_fragments(
    gpu: Machine,
    config: Config,
    tiling: MatmulTiling,
    weights: Buffer,
    spare: Shared,
    position: Position,
    thread: Value,
) -> list[Fragment]:
    """The weights of the `thread`-th thread that multiplies. For the others it is negative."""
    product, shared, index = tiling.product, config.shared_fragments(tiling), jnp.maximum(thread, 0)
    matrix = position.weight_set * config.problem.sides + position.side
    first = (matrix * config.blocks + position.rank) * tiling.fragments
    rounds = product.dtype == FLOAT and config.problem.uses_tensor_cores(product)
    spare += 4 * index
    fragments: list[Fragment] = []
    for number in range(tiling.fragments):
        words = gpu.load(weights.at(first + number, index * (16 // product.dtype.itemsize)), 4)
        words = gpu.round_to_tf32(words) if rounds else words
        # Spread evenly, the loads from shared memory hide behind the other fragments' products.
        if number * shared % tiling.fragments < shared:
            gpu.store(spare, words, thread >= 0)
            fragments.append(spare)
            spare += 4 * tiling.threads
        else:
            fragments.append(words)
    return fragments
