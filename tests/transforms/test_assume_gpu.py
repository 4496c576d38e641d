"""`assume_gpu`: what `explain` answers inside it, and what the kernels are then built for."""

import types

import jax
import numpy as np
import pytest

import jrnn
import pallas_kernels
from pallas_kernels import TARGETS, Feature, current_target, target
from tests.recurrence.helpers import assert_equal, normal, random_params

CELL = jrnn.GRUCell(4)
PARAMS, XS, LABELS = random_params(CELL, 3), normal(2, 5, 3), np.ones((2, 1), np.int32)


def loss(params, **options):
    return jrnn.ctc_loss(jrnn.run(CELL, params, XS, **options)[1], LABELS).sum()


def explained(**options):
    decisions = jrnn.explain(jax.grad(lambda params: loss(params, **options)), PARAMS)
    return [decision.implementation for decision in decisions]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["A100", "RTX3090", "L4", "H100", "B200", "RTX5090"])
def test_explain_answers_for_that_gpu_on_any_machine(name, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with jax.default_device("cpu"), jrnn.assume_gpu(name):
        assert explained() == explained(implementation="pallas") == ["pallas", "pallas"]


def test_a_t4_takes_the_loss_and_all_layers_but_those_in_bfloat16():
    with jrnn.assume_gpu("T4"):
        assert explained() == explained(dtype="float16") == ["pallas", "pallas"]
        assert explained(dtype="bfloat16") == ["scan", "pallas"]
        with pytest.raises(jrnn.UnsupportedError, match="not bfloat16"):
            explained(dtype="bfloat16", implementation="pallas")


def test_without_a_gpu_calls_run_as_outside():
    with jax.default_device("cpu"):
        expected = jax.jit(loss)(PARAMS)
        with jrnn.assume_gpu("A100"):
            assert_equal(jax.jit(loss)(PARAMS), expected)
            with pytest.raises(jrnn.UnsupportedError, match="default device is a CPU"):
                loss(PARAMS, implementation="pallas")


def test_a_warm_jit_is_traced_anew_for_each_gpu():
    seen = []
    function = jax.jit(lambda: seen.append(current_target()))
    with pallas_kernels.simulate():
        for name in ("A100", "L4", "A100"):
            with jrnn.assume_gpu(name):
                function.trace()
    assert seen == [TARGETS["A100"], TARGETS["L4"]]


def device(capability, sms, kib):
    return types.SimpleNamespace(
        compute_capability=capability, core_count=sms, shared_memory_per_block_optin=1024 * kib
    )


def test_on_a_real_gpu_the_kernels_get_what_both_have(monkeypatch):
    monkeypatch.setattr(target, "default_device", lambda: device("8.0", 42, 163))
    with jrnn.assume_gpu("RTX5090"):
        both = current_target()
    assert (both.features, both.sms, both.shared_bytes) == (Feature.AMPERE, 42, 99 * 1024)
    assert both.max_cluster == 1


@pytest.mark.parametrize(
    ("capability", "sms", "cluster"),
    [("9.0", 132, 16), ("9.0", 78, 8), ("9.0", 6, 6), ("12.0", 170, 8), ("8.9", 128, 1)],
)
def test_clusters_past_the_portable_size_need_a_large_gpu(capability, sms, cluster):
    assert target.Target.of_device(device(capability, sms, 99)).max_cluster == cluster


@pytest.mark.parametrize("name", ["a100", "V100", None])
def test_an_unknown_name_is_refused_with_the_known(name):
    with pytest.raises(
        ValueError, match="'T4', 'A100', 'RTX3090', 'L4', 'H100', 'B200', 'RTX5090'"
    ):
        jrnn.assume_gpu(name)
