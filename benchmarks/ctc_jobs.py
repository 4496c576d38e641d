"""The CTC loss and its gradient from float32 logits, measured in jrnn, PyTorch and optax."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ctc_problems import random_problem
from harness import (
    Measure,
    both_times,
    compile_quickly,
    error_meter,
    jax_queue,
    milliseconds,
    normal,
)

import jrnn


def _with_gradient(loss: Any, **options: Any) -> Any:
    return jax.jit(jax.value_and_grad(lambda *args: loss(*args, **options).sum()))


@functools.cache
def _expected(shape: tuple[int, int, int, int]) -> Any:
    logits, labels = random_problem(*shape)
    with jax.enable_x64(True):
        wide = logits.astype(jnp.float64), labels
        reference = compile_quickly(_with_gradient(jrnn.ctc_loss, implementation="scan"), *wide)
        return jax.tree.map(np.float32, jax.device_get(reference(*wide)))


def jrnn_job(shape: tuple[int, int, int, int], gpu: str | None = None) -> Measure:
    """The fused kernels, checked against scan in float64. `gpu` is one to assume."""
    logits, labels = random_problem(*shape)
    with jrnn.assume_gpu(gpu) if gpu else contextlib.nullcontext():
        ours = _with_gradient(jrnn.ctc_loss, implementation="pallas").lower(logits, labels)
    ours, queue = ours.compile(), jax_queue()
    expected = _expected(shape)
    error = error_meter(ours.out_info, expected)(ours(logits, labels), expected)

    def measure() -> dict[str, Any]:
        call_time, gpu_time = both_times(lambda: ours(logits, labels), queue)
        return {"train_ms": call_time, "train_gpu_ms": gpu_time, "error": error}

    return measure


def optax_job(shape: tuple[int, int, int, int]) -> Measure:
    logits, labels = random_problem(*shape)
    arguments = logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape)
    theirs = _with_gradient(optax.ctc_loss).lower(*arguments).compile()
    return lambda: {"train_ms": milliseconds(lambda: theirs(*arguments))}


def torch_job(shape: tuple[int, int, int, int]) -> Measure:
    """The better of PyTorch's own kernel and cuDNN's, which it takes for int32 host labels."""
    import torch

    batch, frames, classes, length = shape

    def measure() -> dict[str, Any]:
        logits = torch.tensor(normal((frames, batch, classes), 0), device="cuda").requires_grad_()
        labels = torch.tensor(np.random.default_rng(0).integers(1, classes, (batch, length)))
        lengths = torch.full((batch,), frames), torch.full((batch,), length)

        def time_with(*targets: Any) -> float:
            def call() -> Any:
                loss = torch.nn.functional.ctc_loss(logits.log_softmax(-1), *targets, 0, "sum")
                return torch.autograd.grad(loss, logits)

            return milliseconds(call, lambda _: torch.cuda.synchronize())

        own = time_with(labels.cuda(), *lengths)
        cudnn = time_with(labels.flatten().int(), *(each.int() for each in lengths))
        return {"train_ms": min(own, cudnn)}

    return measure
