"""Projections and the weights' gradients, at sizes where they are cut into pieces or transposed."""

import jax
import numpy as np
import pytest

import jrnn
from pallas_kernels.recurrence.host.large_products import (
    operand_gradient,
    project,
    projection_gradient,
    weight_gradient,
)
from pallas_kernels.recurrence.host.partial_sums import PartialSums, add_up
from pallas_kernels.recurrence.ir.operations import Matmul
from pallas_kernels.recurrence.planner import use_planner
from pallas_kernels.recurrence.planning.xla_products import Sums
from pallas_kernels.target import TARGETS, pin_target
from tests.kernels.test_schedules import check, planner_for, random_problem


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("sets", [1, 2])
@pytest.mark.parametrize(("inner", "outer"), [(8, 32), (512, 1024)])
def test_a_weight_gradient_sums_the_outer_products_of_each_set_and_head(inner, outer, sets, heads):
    # Small whole numbers, which TF32 holds exactly.
    random, matmul = np.random.default_rng(0), Matmul(np.dtype(np.float32))
    operand, cotangent = (
        random.integers(-3, 4, (sets, 32, 64, heads, size)).astype(np.float32)
        for size in (inner, outer)
    )
    with pin_target(TARGETS["H100"]):
        found = jax.vmap(lambda a, b: weight_gradient(matmul, a, b, heads).sum(axis=0))(
            operand.reshape(sets, 32, 64, -1), cotangent.reshape(sets, 32, 64, -1)
        )
    for index, head in np.ndindex(sets, heads):
        left, right = operand[index, :, :, head], cotangent[index, :, :, head]
        np.testing.assert_array_equal(found[index, head], np.tensordot(left, right, [(0, 1)] * 2))


def test_a_large_projection_is_the_product_for_each_set_of_weights():
    random, matmul = np.random.default_rng(0), Matmul(np.dtype(np.float32))
    operand, weights = (
        random.integers(-3, 4, shape).astype(np.float32)
        for shape in [(4, 2048, 513), (2, 513, 1024)]
    )
    with pin_target(TARGETS["H100"]):
        found = jax.vmap(lambda each: project(matmul, operand, each, matmul.dtype))(weights)
    np.testing.assert_array_equal(found[:, :, :9], operand[:, :9] @ weights[:, None])


# With pieces of the features, of the gates, of the rows, and of rows that need padding.
ODD_SIZES = [(7, 29, 707, 234), (5, 61, 92, 210), (3, 67, 408, 96), (1, 1031, 150, 300)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sizes", ODD_SIZES, ids=str)
def test_a_projection_and_its_gradients_are_right_at_odd_sizes(sizes, dtype):
    (batch, steps, inner, outer), matmul = sizes, Matmul(jax.numpy.dtype(dtype))
    random = np.random.default_rng(0)
    xs, weights, cotangent = (
        random.integers(-3, 4, shape).astype(np.float32)
        for shape in [(batch, steps, inner), (2, inner, outer), (batch, steps, outer)]
    )

    def products(weights):
        rounded = cotangent.astype(matmul.dtype)
        return (
            project(matmul, xs, weights, np.dtype(np.float32)),
            operand_gradient(matmul, xs, weights, rounded),
            projection_gradient(matmul, xs, rounded).sum(axis=0)[:inner],
        )

    with pin_target(TARGETS["H100"]):
        alone, mapped = jax.jit(products)(weights[1]), jax.jit(jax.vmap(products))(weights)
    expected = xs @ weights[1], cotangent @ weights[1].T, np.tensordot(xs, cotangent, [(0, 1)] * 2)
    for found, each_set, wanted in zip(alone, mapped, expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
        np.testing.assert_array_equal(each_set[1], wanted)


@pytest.mark.parametrize("heads", [1, 2])
def test_a_weight_gradient_over_a_prime_number_of_steps_is_padded_with_zeros(heads):
    random, matmul = np.random.default_rng(0), Matmul(np.dtype(np.float32))
    operand, cotangent = (
        random.integers(-3, 4, (1, 2053, heads, size)).astype(np.float32) for size in (512, 1024)
    )
    with pin_target(TARGETS["H100"]):
        flat = (array.reshape(1, 2053, -1) for array in (operand, cotangent))
        found = weight_gradient(matmul, *flat, heads).sum(axis=0)
    for head in range(heads):
        np.testing.assert_array_equal(found[head], operand[0, :, head].T @ cotangent[0, :, head])


@pytest.mark.parametrize(
    ("sums", "terms", "pieces"),
    [
        (Sums(1, 768, 3072), 35_000, 1),
        (Sums(1, 200, 3072), 35_000, 4),
        (Sums(2, 512, 1536), 32_768, 2),
        (Sums(1, 203, 234), 712, 8),
        (Sums(1, 140, 5508), 1836, 2),
    ],
    ids=str,
)
def test_the_pieces_foreseen_are_those_that_xla_takes_on_an_h100(sums, terms, pieces):
    with pin_target(TARGETS["H100"]):
        assert sums.xla_pieces(terms) == pieces
        assert all(count >= pieces / 2 for count in sums.cuts(terms, 1))


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (jrnn.GRUCell(150, reset_after=False), "float16"),
        (jrnn.Bidirectional(jrnn.GRUCell(150)), "float32"),
    ],
    ids=["padded", "in pieces"],
)
def test_the_step_schedule_cuts_its_products_sums(kernels, layer, dtype):
    with use_planner(planner_for("step", (1, 4))):
        check(layer, *random_problem(layer, 60, 9, 3, dtype))


@pytest.mark.parametrize("padding", [0, 0.3])
def test_partial_sums_are_added_up_for_each_set_of_weights(kernels, padding):
    shapes = [(1, 1, 6), (3, 5, 4), (70, 26, 5), (5000, 1, 8), (9, 1, 3), (1, 2, 2), (2, 90, 70)]
    dtypes = ["bfloat16", "float32", "float16", "float32", "float32", "float32", "bfloat16"]
    random = np.random.default_rng(0)
    arrays = [random.integers(-3, 4, (2, *shape)).astype(np.float32) for shape in shapes]
    rows, columns = (
        [
            (random.random(shape[axis]) >= padding) | (np.arange(shape[axis]) == 0)
            for shape in shapes
        ]
        for axis in (1, 2)
    )

    def add(arrays):
        return add_up(list(map(PartialSums, arrays, map(jax.numpy.dtype, dtypes), rows, columns)))

    for index, found in enumerate(jax.jit(jax.vmap(add))(arrays)):
        wanted = arrays[index].sum(axis=1)[:, rows[index]][..., columns[index]]
        np.testing.assert_array_equal(found, wanted.astype(dtypes[index]), strict=True)
