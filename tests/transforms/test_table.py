"""`run` and `ctc_loss` on both implementations, and `scan`, under every transform in table.py."""

import functools

import jax
import pytest

from jrnn import _platform
from tests.support import assert_close
from tests.transforms.problems import B, assert_only_sums_weights, problem
from tests.transforms.table import TABLE

# Scan takes far longer to compile than simulated kernels, so most of its rows wait for --slow.
SLOW_ON_SCAN = TABLE.keys() - {"jit", "grad", "auto_sharding"}
CASES = [("pallas", transform) for transform in TABLE] + [
    pytest.param("scan", transform, marks=pytest.mark.slow if transform in SLOW_ON_SCAN else ())
    for transform in TABLE
]


@pytest.mark.parametrize(("implementation", "transform"), CASES, indirect=["implementation"])
@pytest.mark.parametrize("operation", ["run", "ctc_loss"])
def test_transform_equals_the_plain_call(operation, transform, implementation, lowered):
    row, case = TABLE[transform], problem(operation)
    function, arguments, expected = row.build(functools.partial(case.losses, implementation), case)
    staged = function if hasattr(function, "lower") else jax.jit(function)
    compiled = staged.lower(*arguments).compile()

    assert_close(compiled(*arguments), expected)
    assert set(lowered) == (row.kernels if implementation == "pallas" else set())
    if jax.default_backend() == "gpu":
        assert ("mosaic_gpu" in compiled.as_text()) == (implementation == "pallas")
    if row.data_parallel and jax.device_count() >= 4:
        assert_only_sums_weights(compiled.as_text(), case.weights)
        assert all(rows < B for (rows,) in lowered.values())


@pytest.mark.parametrize("transform", TABLE)
@pytest.mark.parametrize("operation", ["scan", pytest.param("fuse", marks=pytest.mark.slow)])
def test_transform_of_a_fused_scan_equals_that_of_lax_scan(operation, transform, kernels, lowered):
    row, case = TABLE[transform], problem(operation)
    function, arguments, expected = row.build(functools.partial(case.losses, "pallas"), case)
    staged = function if hasattr(function, "lower") else jax.jit(function)
    assert_close(staged(*arguments), expected)
    assert set(lowered) == row.kernels
    if row.data_parallel and jax.device_count() >= 4:
        assert all(rows < B for (rows,) in lowered.values())


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")
@pytest.mark.parametrize("transform", ["shard_map_of_grad", "explicit_sharding"])
@pytest.mark.parametrize("operation", ["run", "ctc_loss"])
def test_sharded_steps_lower_for_cuda(operation, transform, monkeypatch):
    monkeypatch.setattr(_platform, "unsupported_reason", lambda: None)
    case = problem(operation)
    function, arguments, _ = TABLE[transform].build(functools.partial(case.losses, "pallas"), case)
    program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in program
    assert "all_gather" not in program
