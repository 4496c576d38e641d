"""The transducer losses and their gradients in float32, measured in jrnn and in torchaudio.

The logits take gigabytes, so they are made only while a job is measured and has the GPU to itself.
"""

import functools
import math
import multiprocessing
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import QUICK_COMPILE, Measure, both_times, error_meter, jax_queue, milliseconds, normal

import jrnn

Shape = tuple[int, int, int, int]  # B, T, N, V

SHAPES = [(32, 150, 40, 29), (16, 400, 200, 29), (32, 250, 60, 1024), (8, 500, 100, 4096)]
JOINT_SHAPE, JOINER_WIDTH = (16, 600, 150, 4096), 512

_DEVICE = "cuda"
_COPIED_BYTES = 2**30
_PARTS = 4  # of the batch that is joined whole, so that it fits beside the other jobs
_TORCHAUDIO_ERROR = 3e-2  # its alphas are float32 logarithms, with three decimals left at -5000


def _problem(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The logits `[1, T, N + 1, V]` that all rows have, and each row's own labels."""
    batch, frames, length, classes = shape
    labels = np.random.default_rng(0).integers(1, classes, (batch, length), np.int32)
    return normal((1, frames, length + 1, classes), 0), labels


def _with_gradient(loss: Any) -> Any:
    """From floats and labels to each row's loss, and the floats' gradient of their sum."""

    def call(floats: Any, labels: jax.Array) -> Any:
        losses, pull_back = jax.vjp(lambda floats: loss(floats, labels), floats)
        return losses, *pull_back(jnp.ones_like(losses))

    return jax.jit(call)


def _error(actual: Any, expected: Any) -> float:
    return error_meter(actual, expected)(actual, expected)


def _bytes_a_millisecond() -> float:
    """How fast this GPU moves memory, reads and writes together."""
    arrays, negate = [jnp.zeros(_COPIED_BYTES // 4)], jax.jit(jnp.negative, donate_argnums=0)

    def call() -> jax.Array:
        arrays[0] = negate(arrays[0])
        return arrays[0]

    call()
    return 2 * _COPIED_BYTES / milliseconds(call)


def jrnn_job(shape: Shape) -> Measure:
    """The fused kernels. Their last row is checked against scan in float64, and torchaudio."""
    row, labels = _problem(shape)
    logits = jax.ShapeDtypeStruct((shape[0], *row.shape[1:]), row.dtype)
    loss = functools.partial(jrnn.rnnt_loss, implementation="pallas")
    ours, queue = _with_gradient(loss).lower(logits, labels).compile(), jax_queue()
    with jax.enable_x64(True):
        scan = _with_gradient(lambda x, ids: loss(jnp.float64(x), ids, implementation="scan"))
        exact = jax.device_get(
            scan.lower(row, labels[-1:]).compile(QUICK_COMPILE)(row, labels[-1:])
        )
    exact = jax.tree.map(np.float32, exact)
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_process:
        theirs = other_process.submit(_torchaudio_last_row, shape).result()

    def measure() -> dict[str, Any]:
        arguments = jnp.broadcast_to(jax.device_put(row), logits.shape), jax.device_put(labels)
        last = tuple(each[-1:] for each in ours(*arguments))
        difference = _error(last, theirs)
        call_time, gpu_time = both_times(lambda: ours(*arguments)[0], queue)
        limit = 3 * 4 * logits.size / _bytes_a_millisecond()
        failure = {} if difference <= _TORCHAUDIO_ERROR else {"failure": "differs from torchaudio"}
        return failure | {
            "train_ms": call_time,
            "train_gpu_ms": gpu_time,
            "share_of_limit": limit / gpu_time,
            "error": _error(last, exact),
            "torchaudio_error": _error(theirs, exact),
            "torchaudio_difference": difference,
        }

    return measure


def _torchaudio(row: np.ndarray, labels: np.ndarray) -> Any:
    """A function that gives the losses and the gradient."""
    import torch
    from torchaudio.functional import rnnt_loss

    (batch, length), frames = labels.shape, row.shape[1]
    logits = torch.from_numpy(row).to(_DEVICE).repeat(batch, 1, 1, 1).requires_grad_()
    integers = labels, np.full(batch, frames), np.full(batch, length)
    integers = [torch.tensor(each, dtype=torch.int32, device=_DEVICE) for each in integers]

    def call() -> Any:
        losses = rnnt_loss(logits, *integers, blank=0, reduction="none")
        return losses.detach(), *torch.autograd.grad(losses.sum(), logits)

    return call


def _torchaudio_last_row(shape: Shape) -> tuple[np.ndarray, ...]:
    row, labels = _problem(shape)
    return tuple(each.cpu().numpy() for each in _torchaudio(row, labels[-1:])())


def torch_job(shape: Shape) -> Measure:
    problem = _problem(shape)

    def measure() -> dict[str, Any]:
        call = _torchaudio(*problem)
        return {"train_ms": milliseconds(lambda: call()[0], lambda losses: losses.cpu())}

    return measure


def _join(weights: jax.Array, e: jax.Array, p: jax.Array) -> jax.Array:
    return jnp.tanh(e + p) @ weights


def joint_job(shape: Shape, width: int) -> Measure:
    """`rnnt_joint_loss` on the kernels and on scan, against joining whole for `rnnt_loss`.

    None of them has XLA's matmuls tuned, which would take as much memory again as the logits.
    """
    batch, frames, length, classes = shape
    weights = normal((width, classes), 0) / math.sqrt(width)
    vectors = normal((batch, frames, width), 1), normal((batch, length + 1, width), 2)
    labels = np.random.default_rng(0).integers(1, classes, (batch, length), np.int32)
    arguments = jax.device_put(((weights, *vectors), labels))
    split = zip(*(np.split(each, _PARTS) for each in (*vectors, labels)), strict=True)
    parts = jax.device_put([((weights, e, p), ids) for e, p, ids in split])

    def in_tiles(implementation: str, floats: Any, labels: jax.Array) -> jax.Array:
        return jrnn.rnnt_joint_loss(_join, *floats, labels, implementation=implementation)

    def whole(floats: Any, labels: jax.Array) -> jax.Array:
        weights, e, p = floats
        logits = _join(weights, e[:, :, None], p[:, None])
        return jrnn.rnnt_loss(logits, labels, implementation="pallas")

    def compiled(loss: Any, arguments: Any) -> Any:
        return _with_gradient(loss).lower(*arguments).compile(QUICK_COMPILE)

    fused, scan = (compiled(functools.partial(in_tiles, i), arguments) for i in ("pallas", "scan"))
    one_part = compiled(whole, parts[0])

    def measure() -> dict[str, Any]:
        losses, gradients = zip(*(jax.block_until_ready(one_part(*p)) for p in parts), strict=True)
        d_weights, *d_vectors = zip(*gradients, strict=True)
        expected = jnp.concatenate(losses), (sum(d_weights), *map(jnp.concatenate, d_vectors))
        return {
            "train_ms": milliseconds(lambda: fused(*arguments)),
            "scan_ms": milliseconds(lambda: scan(*arguments)),
            "whole_ms": _PARTS * milliseconds(lambda: one_part(*parts[0])),
            "temporary_bytes": fused.memory_analysis().temp_size_in_bytes,
            "whole_bytes": _PARTS * one_part.memory_analysis().temp_size_in_bytes,
            "logit_bytes": 4 * batch * frames * (length + 1) * classes,
            "error": _error(fused(*arguments), expected),
        }

    return measure
