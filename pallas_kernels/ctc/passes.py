"""The launches in order, with the checks that keep them inside their arrays."""

import jax
import jax.numpy as jnp

from pallas_kernels.ctc.gradient import Residuals, write_gradient
from pallas_kernels.ctc.lattice import sum_paths
from pallas_kernels.ctc.problem import Problem
from pallas_kernels.ctc.softmax import measure_frames
from pallas_kernels.ctc.tiling import Tiling, unsupported_reason


def loss(problem: Problem[jax.Array], *, blank_id: int, tiling: Tiling | None = None) -> jax.Array:
    """The float32 loss `[B]`, +inf where no path exists. Needs no memory of size T × N."""
    problem, tiling = _prepare(problem, blank_id, tiling)
    softmax = measure_frames(problem, tiling)
    return sum_paths(problem, softmax, tiling, blank_id=blank_id, with_occupancy=False)[0]


def forward(
    problem: Problem[jax.Array], *, blank_id: int, tiling: Tiling | None = None
) -> Residuals[jax.Array]:
    """The loss, along with all else that `backward` needs."""
    problem, tiling = _prepare(problem, blank_id, tiling)
    softmax = measure_frames(problem, tiling)
    value, occupancy = sum_paths(problem, softmax, tiling, blank_id=blank_id, with_occupancy=True)
    assert occupancy is not None
    return Residuals(value, softmax, occupancy)


def backward(
    problem: Problem[jax.Array],
    residuals: Residuals[jax.Array],
    d_loss: jax.Array,
    *,
    blank_id: int,
    tiling: Tiling | None = None,
) -> jax.Array:
    """The gradient `[B, T, V]`, of the logits' type, for a float32 cotangent `[B]`."""
    problem, tiling = _prepare(problem, blank_id, tiling)
    batch, frames, _ = problem.logits.shape
    _expect("d_loss", d_loss, (batch,), "float32")
    _expect("loss", residuals.loss, (batch,), "float32")
    _expect("softmax", residuals.softmax, (batch, frames, 2), "float32")
    _expect("occupancy", residuals.occupancy, (batch, frames, tiling.width), "int32")
    return write_gradient(problem, residuals, d_loss, tiling, blank_id=blank_id)


def _prepare(
    problem: Problem[jax.Array], blank_id: int, tiling: Tiling | None
) -> tuple[Problem[jax.Array], Tiling]:
    (batch, _, classes), dtype = problem.logits.shape, problem.logits.dtype
    labels = problem.labels.shape[-1]
    if reason := unsupported_reason(problem.logits.shape, labels, dtype):
        raise ValueError(f"These logits and labels don't fit: {reason}.")
    if not 0 <= blank_id < classes:
        raise ValueError(f"blank_id is {blank_id}, but logits has {classes} classes.")
    _expect("labels", problem.labels, (batch, labels), "int32")
    _expect("logit_lengths", problem.logit_lengths, (batch,), "int32")
    _expect("label_lengths", problem.label_lengths, (batch,), "int32")

    tiling = tiling or Tiling.choose(classes, labels, dtype)
    if tiling.width <= labels or classes % tiling.vector or tiling.vector * dtype.itemsize > 16:
        raise ValueError(f"{tiling} doesn't fit {labels} labels and {classes} {dtype} classes.")
    if not tiling.fits():
        raise ValueError(f"{tiling} doesn't fit this GPU.")
    if labels == 0:  # a kernel can't be given an empty array
        problem = problem._replace(labels=jnp.zeros((batch, 1), jnp.int32))
    return problem, tiling


def _expect(name: str, array: jax.Array, shape: tuple[int, ...], dtype: str) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(
            f"{name} must be {dtype}{list(shape)}, not {array.dtype}{list(array.shape)}."
        )
