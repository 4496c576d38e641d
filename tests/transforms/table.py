"""The transforms, one function each.

A row takes `losses(weights, xs, extras)` and its Problem. It returns a function to compile, the
arguments to call it on, and what the plain computation says must come out.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.transforms.problems import B

TRAINING = frozenset({"forward", "backward"})


@dataclasses.dataclass(frozen=True)
class Row:
    build: Callable
    kernels: frozenset  # those that must be in the compiled program, and no others
    data_parallel: bool


TABLE = {}


def row(kernels=TRAINING, *, data_parallel=False):
    def add(build):
        TABLE[build.__name__] = Row(build, frozenset(kernels), data_parallel)
        return build

    return add


def step(losses):
    """A function that gives the losses, and their sum's gradients for the weights and xs."""

    def total(weights, xs, extras):
        each = losses(weights, xs, extras)
        return each.sum(), each

    return lambda *arguments: jax.grad(total, (0, 1), has_aux=True)(*arguments)[::-1]


def arguments(problem):
    return problem.weights, problem.xs, problem.extras


def split(tree, parts):
    return jax.tree.map(lambda leaf: leaf.reshape(parts, B // parts, *leaf.shape[1:]), tree)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def dot(a, b):
    return sum(jax.tree.leaves(jax.tree.map(lambda x, y: (x * y).sum(), a, b)))


def mesh_of(*axis_types):
    """A mesh of four devices, or of one where there are fewer."""
    shape = (
        ((4,), (2, 2))[len(axis_types) - 1] if jax.device_count() >= 4 else (1,) * len(axis_types)
    )
    return jax.make_mesh(shape, ("data", "model")[: len(shape)], axis_types)


def batch_sharded(problem, mesh):
    return jax.device_put(arguments(problem), batch_shardings(mesh))


def batch_shardings(mesh):
    return tuple(NamedSharding(mesh, spec) for spec in (P(), P("data"), P("data")))


@row({"value"})
def jit(losses, problem):
    return losses, arguments(problem), problem.plain()[0]


@row()
def grad(losses, problem):
    return step(losses), arguments(problem), problem.plain()


@row()
def grad_of_vmap(losses, problem):
    def mapped(weights, *batch):
        return jax.vmap(losses, (None, 0, 0))(weights, *split(batch, 2)).reshape(B)

    return step(mapped), arguments(problem), problem.plain()


@row()
def vmap_over_weights(losses, problem):
    ensemble = [problem.weights, problem.direction]
    function = jax.vmap(step(losses), (0, None, None))
    return (
        function,
        (stack(ensemble), problem.xs, problem.extras),
        stack(map(problem.plain, ensemble)),
    )


@row()
def per_example_gradients(losses, problem):
    function = jax.vmap(jax.grad(lambda *example: losses(*example).sum()), (None, 0, 0))
    expected = stack(problem.plain(scale=one)[1][0] for one in np.eye(B, dtype=np.float32))
    return function, (problem.weights, *split((problem.xs, problem.extras), B)), expected


@row({"forward"})
def jvp(losses, problem):
    def function(weights, *batch):
        return jax.jvp(lambda w: losses(w, *batch), (weights,), (problem.direction,))

    slopes = [
        dot(problem.plain(scale=one)[1][0], problem.direction) for one in np.eye(B, dtype="f")
    ]
    return function, arguments(problem), (problem.plain()[0], np.array(slopes))


@row()
def hessian(losses, problem):
    def function(weights, *batch):
        def gradient_at(distances):
            moved = jax.tree.map(lambda w, d: w + distances.sum() * d, weights, problem.direction)
            return (jax.grad(lambda w: losses(w, *batch).sum())(moved),) * 2

        return jax.jacfwd(gradient_at, has_aux=True)(jnp.zeros(2))

    columns = jax.tree.map(lambda leaf: np.stack([leaf, leaf], -1), problem.curvature)
    return function, arguments(problem), (columns, problem.plain()[1][0])


@row()
def grad_of_grad(losses, problem):
    def slope(weights, *batch):
        gradient = jax.grad(lambda w: losses(w, *batch).sum())(weights)
        return dot(gradient, problem.direction), gradient

    expected = problem.curvature, problem.plain()[1][0]
    return jax.grad(slope, has_aux=True), arguments(problem), expected


@row({"value", "forward", "backward"})
def checkpoint(losses, problem):
    return step(jax.checkpoint(losses)), arguments(problem), problem.plain()


@row()
def outer_scan(losses, problem):
    def scanned(weights, *batch):
        _, each = jax.lax.scan(
            lambda _, part: (None, losses(weights, *part)), None, split(batch, 2)
        )
        return each.reshape(B)

    return step(scanned), arguments(problem), problem.plain()


@row(data_parallel=True)
def pmap(losses, problem):
    def on_device(*part):
        each, (d_weights, d_xs) = step(losses)(*part)
        return each, (jax.lax.psum(d_weights, "data"), d_xs)

    devices = mesh_of(AxisType.Auto).size
    function = jax.pmap(on_device, "data", in_axes=(None, 0, 0), out_axes=(0, (None, 0)))
    each, (d_weights, d_xs) = problem.plain()
    batch = split((problem.xs, problem.extras), devices)
    return (
        function,
        (problem.weights, *batch),
        (split(each, devices), (d_weights, split(d_xs, devices))),
    )


@row(data_parallel=True)
def grad_of_shard_map(losses, problem):
    mesh = mesh_of(AxisType.Explicit)
    specs = P(), P("data"), P("data")
    function = step(jax.shard_map(losses, mesh=mesh, in_specs=specs, out_specs=P("data")))
    return function, batch_sharded(problem, mesh), problem.plain()


@row(data_parallel=True)
def shard_map_of_grad(losses, problem):
    mesh = mesh_of(AxisType.Auto)
    in_specs, out_specs = (P(), P("data"), P("data")), (P("data"), (P(), P("data")))
    function = jax.shard_map(step(losses), mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    return function, batch_sharded(problem, mesh), problem.plain()


@row(data_parallel=True)
def explicit_sharding(losses, problem):
    return step(losses), batch_sharded(problem, mesh_of(AxisType.Explicit)), problem.plain()


@row(data_parallel=True)
def auto_sharding(losses, problem):
    # Only in_shardings tells of the mesh here: the arrays' types don't.
    shardings = batch_shardings(mesh_of(AxisType.Auto, AxisType.Auto))
    return jax.jit(step(losses), in_shardings=shardings), arguments(problem), problem.plain()
