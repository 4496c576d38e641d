"""Index maps and the moves that are lowered to them, against NumPy and JAX."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.recurrence import trace_step
from pallas_kernels.recurrence.frontend.lower import lower
from pallas_kernels.recurrence.ir.gather_indices import GatherIndices
from pallas_kernels.recurrence.ir.index_maps import (
    NotAffineError,
    compose,
    cut,
    locate,
    run,
    strided,
)

SHAPES = [(24,), (4, 6), (6, 4), (2, 3, 4), (2, 12), (3, 8), (2, 2, 6)]


def random_view(random, *, repeats):
    """A view of 24 entries, as NumPy makes it and as a map."""
    view = np.arange(24).reshape(SHAPES[random.integers(len(SHAPES))])
    for axis, size in enumerate(view.shape):
        start, stop = sorted(random.choice(size + 1, 2, replace=False))
        part = (
            slice(start, stop, random.choice([1, 1, 2])) if random.random() < 0.5 else slice(None)
        )
        view = view[(slice(None),) * axis + (part,)]
        view = np.flip(view, axis) if random.random() < 0.2 else view
    view = view.transpose(random.permutation(view.ndim)) if random.random() < 0.3 else view
    if repeats and random.random() < 0.3:
        view = np.broadcast_to(view[..., None], (*view.shape, 3))
    return view.ravel(), strided(view.flat[0], view.shape, np.array(view.strides) // view.itemsize)


def test_maps_compose_cut_and_locate_as_their_positions_do():
    random, composed, cuts = np.random.default_rng(0), 0, 0
    for _ in range(1500):
        (positions, view), (taken, region) = (random_view(random, repeats=x) for x in (True, False))
        np.testing.assert_array_equal(view.positions(), positions)
        assert view.extent == range(positions.min(), positions.max() + 1)
        outer = strided(5, *random.permutation([[4, 7], [6, -30]]).T)
        with contextlib.suppress(NotAffineError):
            np.testing.assert_array_equal(
                compose(outer, view).positions(), outer.positions()[positions]
            )
            composed += 1
        with contextlib.suppress(NotAffineError):
            inside, outside = cut(view, region)
            parts = [part.positions() for part in filter(None, [inside, *outside])]
            assert sorted(np.concatenate(parts)) == list(range(view.size))
            wanted = np.flatnonzero(np.isin(positions, taken))
            np.testing.assert_array_equal(parts[0] if inside else [], wanted)
            if inside:
                found = locate(compose(view, inside), region).positions()
                np.testing.assert_array_equal(taken[found], positions[wanted])
            cuts += bool(inside and outside)
    assert composed > 700
    assert cuts > 300


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.transpose(2, 0, 1),
        lambda x: x[1:, ::2, ::-1],
        lambda x: x[:, 1, 1:].T.reshape(2, 3)[::-1],
        lambda x: jnp.ravel(x, order="F"),
        lambda x: jnp.tile(x[0], (2, 3)),
        lambda x: jnp.broadcast_to(x[:, :1, None], (2, 5, 2, 4)),
        lambda x: jnp.roll(x, (1, -1), (1, 2)),
        lambda x: jnp.stack(jnp.unstack(x, axis=1)[::-1], axis=2),
        lambda x: jnp.concatenate(jnp.split(x, [1, 1, 3], axis=2)[::-1], axis=2),
        lambda x: jax.lax.pad(x, x[1, 2, 3], [(1, -1, 0), (-1, 2, 1), (-3, -2, 2)]),
        lambda x: jax.lax.pad(x, x[0, 1, 0], [(-2, 1, 0), (0, 0, 0), (0, 0, 0)]),
    ],
)
def test_a_move_reads_the_entries_that_jax_reads(move):
    numbers = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    program = lower(trace_step(lambda _, x, __: (x, move(x)), (), numbers, ()).program)
    moved, sources = program.results[0].node, ((program.carries[0].node, (run(0, 24),)),)
    found = GatherIndices(moved, run(0, moved.size), sources).make()
    np.testing.assert_array_equal(found, move(jnp.asarray(numbers)).ravel())
