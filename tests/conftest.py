"""Strict JAX settings, the --gpu option, and the fixture that runs a test on both engines."""

import contextlib
import os

import jax
import pytest

import pallas_kernels
from jrnn import _dispatch

CPU_DEVICES = 4


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on a GPU, and fail without one")


def pytest_configure(config):
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    if not config.getoption("--gpu"):
        jax.config.update("jax_platforms", "cpu")
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several workers share one card
    if reason := _dispatch._platform_reason():
        raise pytest.UsageError(f"--gpu was given, but {reason}.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--gpu"):
        config.hook.pytest_deselected(
            items=[item for item in items if item.get_closest_marker("gpu")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture
def kernels(request):
    """Makes the kernels available: the real ones with --gpu, and simulated ones without."""
    real = request.config.getoption("--gpu")
    with contextlib.nullcontext() if real else pallas_kernels.simulate():
        yield


@pytest.fixture(params=["scan", "pallas"])
def implementation(request, monkeypatch):
    """Each implementation's name in turn. Fails a test whose calls all took the other one."""
    name = request.param
    if name == "pallas":
        request.getfixturevalue("kernels")
    taken, decide = set(), _dispatch._decide

    def watched_decide(*args):
        try:
            decision = decide(*args)
        except _dispatch.UnsupportedError:
            taken.add("pallas")  # the test asked for the kernel, and got no substitute
            raise
        taken.add(decision.implementation)
        return decision

    monkeypatch.setattr(_dispatch, "_decide", watched_decide)
    yield name
    assert not taken or name in taken, f"this test is for {name}, but only {taken} ran"
