"""The transducer losses and their gradients in float32, measured in jrnn and in torchaudio.

The logits take gigabytes, so they are made only while a job is measured and has the GPU to itself.
"""

import functools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import (
    Measure,
    both_times,
    compile_quickly,
    error_meter,
    jax_queue,
    milliseconds,
    normal,
)
from large_inputs import apart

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

    return call


def _bandwidth_meter() -> Callable[[], float]:
    """A function for the bytes that this GPU moves in a millisecond, reads and writes together."""
    zeros = compile_quickly(lambda: jnp.zeros(_COPIED_BYTES // 4))
    negate = jax.jit(jnp.negative, donate_argnums=0).lower(zeros.out_info).compile()

    def measure() -> float:
        arrays = [zeros()]

        def call() -> jax.Array:
            arrays[0] = negate(arrays[0])
            return arrays[0]

        return 2 * _COPIED_BYTES / milliseconds(call)

    return measure


def _in_float64(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jrnn.rnnt_loss(jnp.float64(logits), labels, implementation="scan").astype(jnp.float32)


def jrnn_job(shape: Shape) -> Measure:
    """The fused kernels. Their last row is checked against scan in float64, and torchaudio."""
    row, labels = _problem(shape)
    repeat = compile_quickly(lambda row: jnp.broadcast_to(row, (shape[0], *row.shape[1:])), row)
    loss = functools.partial(jrnn.rnnt_loss, implementation="pallas")
    ours = jax.jit(_with_gradient(loss)).lower(repeat.out_info, labels).compile()
    last_row = compile_quickly(lambda results: tuple(each[-1:] for each in results), ours.out_info)
    with jax.enable_x64(True):
        reference = compile_quickly(_with_gradient(_in_float64), row, labels[-1:])
    error = error_meter(last_row.out_info, last_row.out_info)
    queue, bytes_per_ms = jax_queue(), _bandwidth_meter()
    from_torchaudio = _torchaudio_last_row(shape)

    def measure() -> dict[str, Any]:
        one_row, theirs = jax.device_put((row, from_torchaudio))
        with jax.enable_x64(True):
            exact = jax.block_until_ready(reference(one_row, labels[-1:]))
        arguments = repeat(one_row), jax.device_put(labels)
        last = last_row(ours(*arguments))
        difference = error(last, theirs)
        call_time, gpu_time = both_times(lambda: ours(*arguments)[0], queue)
        limit = 3 * arguments[0].nbytes / bytes_per_ms()
        failure = {} if difference <= _TORCHAUDIO_ERROR else {"failure": "differs from torchaudio"}
        return failure | {
            "train_ms": call_time,
            "train_gpu_ms": gpu_time,
            "share_of_limit": limit / gpu_time,
            "error": error(last, exact),
            "torchaudio_error": error(theirs, exact),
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
    """From a process without JAX on the GPU. It comes in files, as a pipe is far slower."""
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "loss.npy"), Path(folder, "gradient.npy")
        apart(_save_last_row, shape, paths)
        return tuple(map(np.load, paths))


def _save_last_row(shape: Shape, paths: tuple[Path, ...]) -> None:
    row, labels = _problem(shape)
    for path, result in zip(paths, _torchaudio(row, labels[-1:])(), strict=True):
        np.save(path, result.cpu().numpy())


def torch_job(shape: Shape) -> Measure:
    problem = _problem(shape)

    def measure() -> dict[str, Any]:
        call = _torchaudio(*problem)
        return {"train_ms": milliseconds(lambda: call()[0], lambda losses: losses.cpu())}

    return measure


def _join(weights: jax.Array, e: jax.Array, p: jax.Array) -> jax.Array:
    return jnp.tanh(e + p) @ weights


def _combine(results: list[Any]) -> Any:
    """The losses and the gradients of a batch, from those of its parts."""
    losses, gradients = zip(*results, strict=True)
    d_weights, *d_vectors = zip(*gradients, strict=True)
    return jnp.concatenate(losses), (sum(d_weights), *map(jnp.concatenate, d_vectors))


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
        return compile_quickly(_with_gradient(loss), *arguments)

    fused, scan = (compiled(functools.partial(in_tiles, i), arguments) for i in ("pallas", "scan"))
    one_part = compiled(whole, parts[0])
    combine = compile_quickly(_combine, [one_part.out_info] * _PARTS)
    error = error_meter(fused.out_info, combine.out_info)

    def measure() -> dict[str, Any]:
        expected = combine([jax.block_until_ready(one_part(*part)) for part in parts])
        return {
            "train_ms": milliseconds(lambda: fused(*arguments)),
            "scan_ms": milliseconds(lambda: scan(*arguments)),
            "whole_ms": _PARTS * milliseconds(lambda: one_part(*parts[0])),
            "temporary_bytes": fused.memory_analysis().temp_size_in_bytes,
            "whole_bytes": _PARTS * one_part.memory_analysis().temp_size_in_bytes,
            "logit_bytes": 4 * batch * frames * (length + 1) * classes,
            "error": error(fused(*arguments), expected),
        }

    return measure
