"""A cell whose rows mix gives, on a sharded batch, what it gives on one device."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jrnn
from tests.recurrence.helpers import normal, random_params
from tests.support import assert_close
from tests.transforms.problems import assert_only_sums_weights
from tests.transforms.table import mesh_of

H = 4
PARAMS = random_params(jrnn.ElmanCell(H), H)


@jax.custom_vjp
def clipping_the_gradient(h):
    return h


clipping_the_gradient.defvjp(lambda h: (h, None), lambda _, d: (d / (1 + jnp.linalg.norm(d)),))


@jax.custom_jvp
def centring_the_tangent(h):
    return h


centring_the_tangent.defjvp(lambda hs, ds: (hs[0], ds[0] - ds[0].mean(0, keepdims=True)))

# What each does to the state and the input, before an Elman step.
MIXERS = {
    "mean of states": lambda h, x: (h - h.mean(0, keepdims=True), x),
    "mean of inputs": lambda h, x: (h, x - x.mean(0, keepdims=True)),
    "neighbour": lambda h, x: (jnp.roll(h, 1, 0), x),
    "pairs": lambda h, x: (jnp.flip(h.reshape(-1, 2, H), 1).reshape(h.shape), x),
    "reshape": lambda h, x: (h + h.reshape(H, -1).mean(0)[:, None], x),
    "batch size in an array": lambda h, x: (h * (np.ones((1, H), "f4") / len(h)), x),
    "running sum": lambda h, x: (h, jnp.cumsum(x, 0) / 4),
    "lookup": lambda h, x: (h[jnp.argmax(x, 1)], x),
    "attention": lambda h, x: (jax.nn.softmax(h @ x.T) @ h, x),
    "batch size": lambda h, x: (h / len(h), x),
    "row number": lambda h, x: (h, x + jnp.arange(len(x), dtype=x.dtype)[:, None] / 8),
    "noise": lambda h, x: (h, x + jax.random.normal(jax.random.key(0), x.shape)),
    "gradient": lambda h, x: (clipping_the_gradient(h), x),
    "tangent": lambda h, x: (centring_the_tangent(h), x),
}


@dataclasses.dataclass(frozen=True)
class Mixing(jrnn.ElmanCell):
    mix: Any = None

    def step(self, params, state, x):
        return super().step(params, *self.mix(state, x))


def training(run):
    def loss(params, xs):
        state, ys = run(params, xs)
        return jnp.sin(ys).sum() + (state**2).sum(), (state, ys)

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


def on_lax_scan(cell, params, xs):
    step, start = functools.partial(cell.step, params), jnp.zeros((len(xs), H))
    state, ys = jax.lax.scan(step, start, xs.swapaxes(0, 1))
    return state, ys.swapaxes(0, 1)


def sharded(kind, xs):
    mesh = mesh_of(kind)
    return jax.device_put((PARAMS, xs), (NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))))


def check(name, kind, rows=8, **options):
    cell, xs = Mixing(H, mix=MIXERS[name]), normal(rows, 3, H)
    expected = training(functools.partial(on_lax_scan, cell))(PARAMS, xs)
    with warnings.catch_warnings(action="ignore", category=jrnn.FallbackWarning):
        actual = training(functools.partial(jrnn.run, cell, **options))(*sharded(kind, xs))
    assert_close(actual, expected)


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize(
    "kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)], ids=str
)
def test_on_scan(name, kind):
    check(name, kind, implementation="scan")


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_where_there_are_kernels_and_each_device_has_one_row(name, kind, kernels):
    check(name, kind, rows=4)


@pytest.mark.parametrize("name", ["mean of states", "mean of inputs"])
def test_in_chunks_under_set_mesh(name, kernels):
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        check(name, AxisType.Explicit, checkpoint_every=2)


@pytest.mark.parametrize("mixes", [False, True])
def test_a_step_that_closes_over_a_traced_value(mixes):
    def slope(run, params, xs):
        def loss(scale):
            cell = Mixing(H, mix=lambda h, x: (scale * (jnp.flip(h, 0) if mixes else h), x))
            return run(cell, params, xs)[1].sum()

        return jax.jit(jax.grad(loss))(0.5)

    xs, run = normal(8, 3, H), functools.partial(jrnn.run, implementation="scan")
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        actual = slope(run, *sharded(AxisType.Explicit, xs))
    assert_close(actual, slope(on_lax_scan, PARAMS, xs))


def test_the_results_stay_sharded_in_an_eager_call():
    cell = Mixing(H, mix=MIXERS["mean of states"])
    params, xs = sharded(AxisType.Explicit, normal(8, 3, H))
    options = {"lengths": np.arange(8) % 4, "implementation": "scan"}
    results = jrnn.run(cell, params, xs, **options)
    assert [jax.typeof(each).sharding.spec[0] for each in results] == ["data"] * 2
    assert_close(results, jrnn.run(cell, PARAMS, np.asarray(xs), **options))


@pytest.mark.slow
@pytest.mark.skipif("jax.device_count() < 4")
@pytest.mark.parametrize("rows", [4, 8])
@pytest.mark.parametrize(
    "cell",
    [
        jrnn.LSTMCell(H, layer_norm=True),
        jrnn.GRUCell(H, reset_after=False),
        jrnn.ElmanCell(H, activation=jax.nn.relu),
        jrnn.LMUCell(H, order=2, theta=3.0),
        jrnn.SLSTMCell(H, num_heads=2),
        jrnn.MinGRUCell(H),
    ],
    ids=repr,
)
def test_built_in_cells_still_run_on_each_device_alone(cell, rows):
    params, (_, xs) = random_params(cell, H), sharded(AxisType.Explicit, normal(rows, 3, H))

    def loss(params, xs):
        return jrnn.run(cell, params, xs, implementation="scan")[1].sum()

    assert "shard_map" in str(jax.make_jaxpr(loss)(params, xs))
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        assert "shard_map" in str(jax.make_jaxpr(loss)(params, xs))
    assert_only_sums_weights(jax.jit(jax.grad(loss)).lower(params, xs).compile().as_text(), params)
