"""Random layers, shapes, masks and options against the NumPy loops."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import jrnn
from jrnn._self_check._gate import kernel_type
from tests.recurrence import reference
from tests.recurrence.helpers import (
    DirectionCell,
    MinimalCell,
    TraceCell,
    differentiator,
    in_float64,
    normal,
    random_like,
    random_params,
    random_state,
    runner,
    weighted_sum,
)
from tests.support import assert_close, tolerance


def seeded(examples):
    """Every example compiles, so there are few, and a failure isn't shrunk."""
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )


sizes, flags = st.integers(1, 7), st.booleans()
fusable_cells = st.one_of(
    st.builds(
        jrnn.LSTMCell, sizes, use_bias=flags, peephole=flags, forget_bias=st.sampled_from([0, 1.5])
    ),
    st.builds(jrnn.GRUCell, sizes, use_bias=flags),
    st.builds(jrnn.ElmanCell, sizes, use_bias=flags),
    st.builds(TraceCell, sizes),
    st.builds(MinimalCell, sizes),
)
cells = st.one_of(
    st.builds(
        jrnn.LSTMCell,
        sizes,
        peephole=flags,
        cell_clip=st.sampled_from([None, 0.4]),
        projection_size=st.none() | sizes,
        layer_norm=flags,
    ),
    st.builds(jrnn.GRUCell, sizes, use_bias=flags, reset_after=flags, layer_norm=flags),
    st.builds(jrnn.LMUCell, sizes, order=sizes, theta=st.floats(2, 20), memory_size=sizes),
    st.builds(DirectionCell, sizes),
    fusable_cells,
)
layers = st.one_of(
    cells,
    st.builds(jrnn.Bidirectional, cells, merge=st.sampled_from(["concat", "sum", "mean", "mul"])),
    st.builds(jrnn.Stack, st.lists(cells, min_size=2, max_size=2)),
)


@st.composite
def calls(draw, layers, batch_shapes=((3,), (), (1,), (2, 3))):
    """A layer, its inputs, arrays and options, with one flat batch axis."""
    layer, steps, features = draw(layers), draw(st.integers(1, 9)), draw(sizes)
    batch_shape = draw(st.sampled_from(batch_shapes))
    batch, seed = math.prod(batch_shape), draw(st.integers(0, 1000))
    generator = np.random.default_rng(seed)
    arrays = {
        "lengths": generator.integers(0, steps + 1, batch),
        "mask": generator.random((batch, steps)) < 0.7,
        "resets": generator.random((batch, steps)) < 0.25,
    }
    arrays = {name: array for name, array in arrays.items() if draw(flags)}
    state = random_state(layer, (batch,), seed) if draw(flags) else None
    inputs = (
        random_params(layer, features, seed),
        normal(batch, steps, features, seed=seed),
        state,
    )
    options = {"reverse": draw(flags), "checkpoint_every": draw(st.none() | st.integers(1, 10))}
    return layer, inputs, arrays, options, batch_shape


def check_values(call, implementation, time_major, dtype):
    layer, (params, xs, state), arrays, options, batch_shape = call

    def unflatten(array):
        return array.reshape((*batch_shape, *array.shape[1:]))

    def arrange(array):
        moves = time_major and array.ndim > 1
        return np.moveaxis(unflatten(array), len(batch_shape), 0) if moves else unflatten(array)

    engine = runner(
        layer, time_major=time_major, dtype=dtype, implementation=implementation, **options
    )
    with jax.enable_x64(dtype == jnp.float64):
        result = engine(
            params, arrange(xs), jax.tree.map(unflatten, state), **jax.tree.map(arrange, arrays)
        )
    final, ys = reference.run(layer, params, xs, state, reverse=options["reverse"], **arrays)
    assert result[1].dtype == dtype
    assert_close(result, (jax.tree.map(unflatten, final), arrange(ys)), tolerance(dtype))


@seeded(16)
@given(calls(layers), flags)
def test_any_layer_equals_the_numpy_loop(call, time_major):
    check_values(call, "scan", time_major, jnp.float64)


@seeded(5)
@given(
    calls(fusable_cells, [(9,), (2, 3)]),
    flags,
    st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]),
)
def test_both_engines_equal_the_numpy_loop_in_any_type(implementation, call, time_major, dtype):
    check_values(call, implementation, time_major, kernel_type(jnp.dtype(dtype).name))


@seeded(4)
@given(calls(layers))
def test_gradients_equal_finite_differences_of_the_numpy_loop(call):
    layer, inputs, arrays, options, _ = call
    engine = differentiator(layer, implementation="scan", **options)
    _, gradients = in_float64(engine, *inputs, **arrays)
    direction = jax.tree.map(np.float64, random_like(inputs, seed=2))

    def loss(distance):
        moved = jax.tree.map(lambda start, way: start + distance * way, inputs, direction)
        return weighted_sum(reference.run(layer, *moved, reverse=options["reverse"], **arrays))

    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, direction)))
    np.testing.assert_allclose(slope, (loss(1e-7) - loss(-1e-7)) / 2e-7, rtol=1e-5, atol=1e-7)
