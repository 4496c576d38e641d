"""Both losses under transforms from tests/transforms/table.py, and in other shardings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jrnn
from tests.support import assert_close
from tests.transforms.problems import COLLECTIVE, B, Problem, assert_only_sums_weights, normal_like
from tests.transforms.table import TABLE, mesh_of, split

pytestmark = pytest.mark.slow

T, N, D, V = 4, 2, 2, 4


def losses(route, implementation, weights, xs, extras):
    def join(kernel, e, p):
        return jnp.tanh(e + p) @ (kernel * weights["closed over"])

    predicted = jnp.stack([jnp.sin(n + xs.sum(axis=-2)) for n in range(N + 1)], axis=-2)
    options = {"implementation": implementation, **extras}
    if route == "joint":
        return jrnn.rnnt_joint_loss(join, weights["kernel"], xs, predicted, **options)
    logits = join(weights["kernel"], xs[..., :, None, :], predicted[..., None, :, :])
    return jrnn.rnnt_loss(logits, **options)


@functools.cache
def problem():
    lengths = np.int32([4, 3, 1, 0, 2, 1, 1, 2])  # so that the devices would skip different tiles
    labels = np.arange(B * N, dtype=np.int32).reshape(B, N) ** 2 % (V - 1) + 1
    extras = {"labels": labels, "logit_lengths": lengths, "label_lengths": (lengths + 1) // 2}
    weights = {"kernel": np.empty((D, V)), "closed over": np.empty((D, V))}
    floats = normal_like((weights, np.empty((B, T, D))), seed=1)
    return Problem(functools.partial(losses, "whole"), *floats, extras)


@pytest.mark.parametrize(
    ("route", "transform"),
    [("whole", "explicit_sharding"), ("joint", "shard_map_of_grad"), ("joint", "auto_sharding")],
)
def test_data_parallel_steps_equal_the_plain_call(route, transform, tile, implementation):
    tile(1, 2, 2)
    case = problem()
    function, arguments, expected = TABLE[transform].build(
        functools.partial(losses, route, implementation), case
    )
    staged = function if hasattr(function, "lower") else jax.jit(function)
    compiled = staged.lower(*arguments).compile()
    assert_close(compiled(*arguments), expected)
    if route == "joint":  # the devices also agree on which tiles to skip
        assert {kind for _, kind in COLLECTIVE.findall(compiled.as_text())} <= {"all-reduce"}
    else:
        assert_only_sums_weights(compiled.as_text(), case.weights)


# The loops over tiles take long to compile, and it is tracing that a wrong type or rule stops.
@pytest.mark.parametrize("transform", ["jvp", "per_example_gradients", "pmap"])
def test_transform_traces(transform, tile, implementation):
    tile(1, 2, 2)
    joint = functools.partial(losses, "joint", implementation)
    function, arguments, expected = TABLE[transform].build(joint, problem())
    result = jax.eval_shape(function, *arguments)
    assert jax.tree.map(np.shape, result) == jax.tree.map(np.shape, expected)


@pytest.mark.parametrize("route", ["whole", "joint"])
@pytest.mark.parametrize(
    ("weights_spec", "xs_spec"),
    [(P(), P(None, "data")), (P(), P(None, None, "data")), (P(None, "model"), P("data"))],
    ids=["second batch axis", "time", "classes"],
)
def test_losses_are_sharded_like_the_batch(route, weights_spec, xs_spec, tile, implementation):
    tile(1, 2, 2)
    case = problem()
    xs, extras = split((case.xs, case.extras), 2)
    with jax.set_mesh(mesh_of(AxisType.Explicit, AxisType.Explicit)):
        floats = jax.device_put(case.weights, weights_spec), jax.device_put(xs, xs_spec)
        result = jax.eval_shape(functools.partial(losses, route, implementation), *floats, extras)
    assert result.sharding.spec == P(*(*xs_spec, None)[:2])


def test_vmap_over_a_sharded_axis_traces(tile, implementation):
    tile(1, 2, 2)
    case, mapped = (
        problem(),
        jax.vmap(functools.partial(losses, "joint", implementation), (None, 0, 0)),
    )
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        result = jax.eval_shape(
            mapped, case.weights, *jax.device_put((case.xs, case.extras), P("data"))
        )
    assert result.sharding.spec == P("data")


@pytest.mark.parametrize("varying", ["weights", "xs", "labels", "logit_lengths", "label_lengths"])
@pytest.mark.parametrize("route", ["whole", "joint"])
def test_shard_map_traces_when_one_argument_alone_varies(route, varying, tile, implementation):
    tile(1, 2, 2)
    case, mesh = problem(), mesh_of(AxisType.Auto)

    def function():
        given = {"weights": case.weights, "xs": case.xs, **case.extras}
        given[varying] = jax.lax.pcast(given[varying], "data", to="varying")
        return losses(route, implementation, given.pop("weights"), given.pop("xs"), given)

    mapped = jax.shard_map(function, mesh=mesh, in_specs=(), out_specs=P("data"))
    assert jax.eval_shape(mapped).shape == (B * mesh.size,)
