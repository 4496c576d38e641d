"""Strict JAX settings, the command-line options, and the fixture for both implementations."""

import contextlib
import gc
import os

import jax
import pytest

import jrnn
import pallas_kernels
from jrnn import _dispatch, _platform

CPU_DEVICES = 4


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on a GPU, and fail without one")
    parser.addoption("--assume-gpu", metavar="NAME", help="run inside jrnn.assume_gpu(NAME)")
    parser.addoption("--slow", action="store_true", help="run the tests marked slow too")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: slow to compile on a CPU; needs --slow or --gpu")
    config.addinivalue_line("markers", "default_flags: `make test-gpu` repeats it with XLA's own")
    config.addinivalue_line("markers", "bfloat16: skipped on a GPU whose kernels lack that type")
    gc.set_threshold(100_000)  # tracing makes objects so fast that the default collects constantly
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    if not config.getoption("--gpu"):
        jax.config.update("jax_platforms", "cpu")
        compile_quickly_on_cpu()
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several workers share one card
    # Tuning XLA's own matmuls would take most of the run. An empty XLA_FLAGS is left as it is.
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    )
    if reason := _platform.unsupported_reason():
        raise pytest.UsageError(f"--gpu was given, but {reason}.")


def compile_quickly_on_cpu():
    """At the tests' sizes, compiling takes far longer than running."""
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # later versions have no such flag, and would abort
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        return
    unwanted = {"gpu"} if config.getoption("--slow") else {"gpu", "slow"}
    dropped = {item for item in items if any(mark.name in unwanted for mark in item.iter_markers())}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def assumed_gpu(request):
    name = request.config.getoption("--assume-gpu")
    with jrnn.assume_gpu(name) if name else contextlib.nullcontext():
        needs_bfloat16 = request.node.get_closest_marker("bfloat16")
        if needs_bfloat16 and not pallas_kernels.current_target().multiplies("bfloat16"):
            pytest.skip("this GPU's kernels lack bfloat16")
        yield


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
