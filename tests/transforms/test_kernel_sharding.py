"""A kernel under shardings other than the plain split of the batch, tried on a stand-in op."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import assert_close
from tests.transforms.problems import COLLECTIVE, assert_only_sums_weights, normal_like
from tests.transforms.stand_in import total
from tests.transforms.table import mesh_of

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
WS, XS = normal_like((np.empty((2, 4, 6)), np.empty((2, 8, 4))), seed=0)
W, X, ON = WS[0], XS[0], np.arange(8) % 3 > 0

pytestmark = pytest.mark.usefixtures("kernels")
on_each_kind_of_mesh = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)


def gradients(f):
    return jax.grad(f, (0, 1))


def check(transform, mesh, arguments, specs):
    """Compares with the reference on one device, and returns the compiled program's text."""
    expected = jax.jit(transform(functools.partial(total, on=ON, implementation="scan")))(
        *arguments
    )
    placed = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))
    compiled = jax.jit(transform(functools.partial(total, on=ON))).lower(*placed).compile()
    assert_close(compiled(*placed), expected)
    return compiled.as_text()


@on_each_kind_of_mesh
@pytest.mark.parametrize(
    "specs",
    [(P(), P()), (P("data", "model"), P("data")), (P(), P("model", "data"))],
    ids=["nothing", "weights", "features"],
)
def test_other_sharded_axes(kind, specs):
    check(gradients, mesh_of(kind, kind), (W, X), specs)


@pytest.mark.parametrize("kinds", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)], ids=str)
def test_a_batch_split_over_two_mesh_axes(kinds):
    program = check(gradients, mesh_of(*kinds), (W, X), (P(), P(("data", "model"))))
    assert_only_sums_weights(program, W)


@on_each_kind_of_mesh
@pytest.mark.parametrize("spec", [P("data"), P(None, "data"), P("model", "data")], ids=str)
def test_vmap_keeps_rows_where_they_are(kind, spec):
    def transform(f):
        return gradients(lambda *arguments: jax.vmap(f, (None, 0))(*arguments).sum())

    assert_only_sums_weights(check(transform, mesh_of(kind, kind), (W, XS), (P(), spec)), W)


@on_each_kind_of_mesh
def test_an_ensemble_spread_over_devices_needs_no_collective(kind):
    mesh = mesh_of(kind, kind)
    program = check(lambda f: jax.vmap(gradients(f)), mesh, (WS, XS), (P("model"), P("model")))
    assert not COLLECTIVE.search(program)


@on_each_kind_of_mesh
def test_second_derivatives_of_a_sharded_batch(kind):
    def transform(f):
        return gradients(lambda *arguments: (jax.grad(f)(*arguments) ** 2).sum())

    check(transform, mesh_of(kind), (W, X), (P(), P("data")))


@on_each_kind_of_mesh
@pytest.mark.parametrize("manual", [{"data"}, {"data", "model"}], ids=len)
def test_first_and_second_derivatives_of_shard_map(kind, manual):
    mesh = mesh_of(kind, kind)

    def derivatives(f, *arguments):
        w = jnp.asarray(W)
        return jax.jvp(lambda w: gradients(f)(w, *arguments), (w,), (w,))

    @functools.partial(
        jax.shard_map,
        mesh=mesh,
        axis_names=manual,
        in_specs=(P(), P("data"), P("data")),
        out_specs=P(),
    )
    def sharded(*arguments):
        return jax.lax.psum(total(*arguments), "data")

    expected = jax.jit(
        lambda: derivatives(functools.partial(total, implementation="scan"), X, ON)
    )()
    with jax.set_mesh(mesh):
        actual = jax.jit(functools.partial(derivatives, sharded))(
            *jax.device_put((X, ON), P("data"))
        )
    assert_close(actual, expected)


@pytest.mark.parametrize("rows", [8, 7], ids=["even", "uneven"])
def test_a_sharding_constraint_under_set_mesh(rows, lowered):
    def constrained(w, x):
        return total(w, jax.lax.with_sharding_constraint(x, P("data")), ON[:rows])

    expected = gradients(total)(W, X[:rows], ON[:rows], "scan")
    with jax.set_mesh(mesh := mesh_of(AUTO)):
        assert_close(jax.jit(gradients(constrained))(W, X[:rows]), expected)
    assert lowered["backward"] == (rows if rows % mesh.size else rows // mesh.size,)


@on_each_kind_of_mesh
def test_eager_calls_on_sharded_arrays(kind):
    expected = gradients(total)(W, X, ON, "scan")
    with jax.set_mesh(mesh_of(kind)):
        assert_close(gradients(total)(W, jax.device_put(X, P("data")), ON), expected)


def test_one_device_gets_no_partitioning():
    program = jax.jit(gradients(total)).lower(W, X, ON).as_text()
    assert "custom_call" not in program
    assert "sdy." not in program
