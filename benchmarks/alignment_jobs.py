"""Forced alignment from float32 logits, measured in jrnn and torchaudio."""

import functools
from typing import Any

import jax
import numpy as np
from ctc_problems import random_problem
from harness import Measure, milliseconds
from large_inputs import HOUR, apart

import jrnn

SHAPES = {  # B, T, V, N
    "batch": (32, 800, 32, 200),
    "minutes": (1, 15_000, 32, 4000),
    "hour": HOUR,
}
ON_TORCHAUDIO = ("batch", "minutes")  # it keeps a table of T × (2N + 1) back-pointers

Shape = tuple[int, int, int, int]


def _compiled(implementation: str, *arguments: jax.Array) -> Any:
    align = functools.partial(jrnn.ctc_align, implementation=implementation)
    return functools.partial(jax.jit(align).lower(*arguments).compile(), *arguments)


def _peak_bytes(shape: Shape) -> int:
    """The most GPU memory that the process has used, inputs and results included."""
    jax.block_until_ready(_compiled("pallas", *random_problem(*shape))())
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def jrnn_job(shape: Shape) -> Measure:
    """The fused kernels, which must find the same path as scan."""
    problem = random_problem(*shape)
    ours, on_scan = (_compiled(name, *problem) for name in ("pallas", "scan"))
    peak_bytes = apart(_peak_bytes, shape)

    def measure() -> dict[str, Any]:
        found, expected = jax.device_get((ours(), on_scan()))
        assert np.isfinite(expected.scores).all()
        np.testing.assert_array_equal(found.path, expected.path)
        error = float(np.abs(found.scores / expected.scores - 1).max())
        return {"ms": milliseconds(ours), "error": error, "peak_bytes": peak_bytes}

    return measure


def torchaudio_job(shape: Shape) -> Measure:
    """`forced_align` takes one row at a time, of log-probabilities."""
    import torch
    from torchaudio.functional import forced_align

    batch, frames, classes, length = shape

    def measure() -> dict[str, Any]:
        random = np.random.default_rng(0)
        logits = random.standard_normal((batch, 1, frames, classes), np.float32)
        labels = random.integers(1, classes, (batch, 1, length), np.int32)
        logits, labels = (torch.tensor(each, device="cuda") for each in (logits, labels))

        def call() -> Any:
            return list(map(forced_align, logits.log_softmax(-1), labels))

        return {"ms": milliseconds(call, lambda _: torch.cuda.synchronize())}

    return measure
