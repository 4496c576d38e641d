"""A launch gets its arrays right, whatever XLA does around it, and never hangs or aborts."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jrnn
from pallas_kernels.simt import WARPGROUP, Grid, launch
from tests.docs.samples import ROOT

ROWS = np.arange(4 * WARPGROUP, dtype=np.int32).reshape(4, WARPGROUP)


def add_in_place(total, term):
    def body(gpu, term, _, total):
        [a], [b] = (gpu.load(each.at(0, gpu.thread)) for each in (total, term))
        gpu.store(total.at(0, gpu.thread), [a + b])

    unused = jax.ShapeDtypeStruct((1,), jnp.int32)
    return launch(body, Grid("add", 1, WARPGROUP, 0), inputs=term, outputs=unused, updated=total)[1]


def double(term):
    def body(gpu, term, twice, _):
        [a] = gpu.load(term.at(0, gpu.thread))
        gpu.store(twice.at(0, gpu.thread), [a + a])

    twice = jax.ShapeDtypeStruct(term.shape, term.dtype)
    return launch(body, Grid("double", 1, WARPGROUP, 0), inputs=term, outputs=twice)[0]


def double_a_slice(values):
    return double(values[3 : 3 + WARPGROUP])


def double_windows(values):
    def step(index, doubled):
        window = lax.dynamic_slice(values, [3 * index], [WARPGROUP])
        return lax.dynamic_update_slice(doubled, double(window), [3 * index])

    return lax.fori_loop(0, 4, step, jnp.zeros_like(values))


@pytest.mark.default_flags
def test_an_operand_that_starts_at_an_odd_address(kernels):
    values = ROWS.ravel()
    np.testing.assert_array_equal(jax.jit(double_a_slice)(values), 2 * values[3 : 3 + WARPGROUP])


@pytest.mark.default_flags
def test_operands_and_results_that_a_loop_puts_at_odd_addresses(kernels):
    values = ROWS.ravel()
    expected = np.where(values < 9 + WARPGROUP, 2 * values, 0)
    np.testing.assert_array_equal(jax.jit(double_windows)(values), expected)


@pytest.mark.default_flags
def test_operands_that_are_slices(kernels):
    total = jax.jit(lambda rows: add_in_place(rows[1], rows[2]))(ROWS)
    np.testing.assert_array_equal(total, ROWS[1] + ROWS[2])


@pytest.mark.default_flags
def test_operands_and_results_that_a_scan_slices_and_stacks(kernels):
    totals = jax.jit(lambda rows: lax.map(lambda row: add_in_place(2 * row, row), rows))(ROWS)
    np.testing.assert_array_equal(totals, 3 * ROWS)


@pytest.mark.parametrize(
    "grid",
    [
        Grid("clusters", 2, WARPGROUP, 0, cluster=2),
        Grid("shared memory", 1, WARPGROUP, 100 * 256),
        Grid("threads", 1, 9 * WARPGROUP, 0),
    ],
    ids=lambda grid: grid.name,
)
def test_a_launch_that_the_driver_would_refuse_is_never_made(kernels, grid):
    with jrnn.assume_gpu("L4"), pytest.raises(ValueError, match="can't launch"):
        launch(lambda *_: None, grid, inputs=ROWS, outputs=None)


WAIT_FOR_EVER = """
import sys, jax, jax.numpy as jnp
from pallas_kernels.simt import Grid, int32, launch

def body(gpu, _, out, memory):
    if sys.argv[1] == "count":
        gpu.wait_for_count(memory.at(0), 1, gpu.thread == 0)
    else:
        gpu.poll_packets([memory.at(0)], int32(1))

grid, out = Grid("waiting", 2, 128, 0, max_polls=100_000), jax.ShapeDtypeStruct((1,), "int32")
wait = jax.jit(lambda memory: launch(body, grid, inputs=None, outputs=out, updated=memory))
memory = jnp.zeros((1, 4), "int32")
for _ in range(2):
    try:
        jax.block_until_ready(wait(memory))
    except Exception as error:
        print("raised", error, flush=True)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("wait", ["count", "packet"])
def test_a_wait_that_never_ends_raises_and_so_does_the_next_launch(wait):
    """In a process of its own, since CUDA refuses all work after such an error."""
    command = [sys.executable, "-c", WAIT_FOR_EVER, wait]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.stdout.count("raised") == 2, result.stdout + result.stderr
    assert result.returncode == 0, result.stderr
