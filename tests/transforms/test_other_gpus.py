"""No kernel reaches a GPU that it wasn't built for, where it would abort the process."""

import functools

import jax
import numpy as np
import pytest

import jrnn
from jrnn import _platform
from pallas_kernels.target import TARGETS, Target
from tests.support import assert_close
from tests.transforms.problems import problem
from tests.transforms.table import TABLE, arguments, step

needs_four_devices = pytest.mark.skipif("jax.device_count() < 4")


def training(operation):
    case = problem(operation)
    return jax.jit(step(functools.partial(case.losses, None))), arguments(case), case.plain()


@pytest.mark.parametrize("operation", ["run", "ctc_loss"])
def test_an_export_runs_anywhere(operation, kernels, lowered):
    function, inputs, expected = training(operation)
    with pytest.warns(jrnn.FallbackWarning, match="exported call.*any GPU"):
        stored = jax.export.export(function)(*inputs).serialize()
    assert not lowered
    assert_close(jax.export.deserialize(stored).call(*inputs), expected)


def test_an_export_for_cuda_holds_no_kernel(monkeypatch):
    if jax.__version_info__ < (0, 11, 2):
        pytest.skip("the kernels need JAX 0.11.2")
    monkeypatch.setattr(_platform, "unsupported_reason", lambda: None)
    loss = jax.jit(lambda logits: jrnn.ctc_loss(logits, [[1, 2]]))
    with pytest.warns(jrnn.FallbackWarning, match="exported call"):
        exported = jax.export.export(loss, platforms=["cuda"])(np.zeros((1, 5, 3), np.float32))
    assert "mosaic" not in exported.mlir_module()


@pytest.fixture
def two_kinds(monkeypatch, kernels):
    """The last of four devices is an A100, and the others are H100s."""
    monkeypatch.setattr(
        Target, "of_device", lambda device: TARGETS["A100" if device.id == 3 else "H100"]
    )
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow  # all the tests that follow must compile again
@needs_four_devices
def test_only_the_default_devices_kind_gets_the_kernels(two_kinds, lowered):
    function, inputs, expected = training("ctc_loss")
    with pytest.warns(jrnn.FallbackWarning, match="built for the default device"):
        assert_close(function(*jax.device_put(inputs, jax.devices()[3])), expected)
    assert not lowered
    assert_close(function(*jax.device_put(inputs, jax.devices()[1])), expected)
    assert set(lowered) == {"forward", "backward"}


@pytest.mark.slow
@needs_four_devices
@pytest.mark.parametrize("transform", ["pmap", "explicit_sharding", "auto_sharding"])
def test_a_mesh_of_two_kinds_runs_on_scan(transform, two_kinds, lowered):
    case = problem("run")
    function, inputs, expected = TABLE[transform].build(functools.partial(case.losses, None), case)
    with pytest.warns(jrnn.FallbackWarning, match="built for the default device"):
        assert_close(
            (function if hasattr(function, "lower") else jax.jit(function))(*inputs), expected
        )
    assert not lowered
