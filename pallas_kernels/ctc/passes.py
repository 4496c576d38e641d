"""The launches in order, with the checks that keep them inside their arrays."""

import jax

from pallas_kernels.ctc.gradient import Residuals, write_gradient
from pallas_kernels.ctc.lattice import sum_paths
from pallas_kernels.ctc.problem import Problem, checked, expect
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
    expect("d_loss", d_loss, (batch,), "float32")
    expect("loss", residuals.loss, (batch,), "float32")
    expect("softmax", residuals.softmax, (batch, frames, 2), "float32")
    expect("occupancy", residuals.occupancy, (batch, frames, tiling.width), "int32")
    return write_gradient(problem, residuals, d_loss, tiling, blank_id=blank_id)


def _prepare(
    problem: Problem[jax.Array], blank_id: int, tiling: Tiling | None
) -> tuple[Problem[jax.Array], Tiling]:
    classes, dtype = problem.logits.shape[-1], problem.logits.dtype
    labels = problem.labels.shape[-1]
    problem = checked(problem, blank_id, unsupported_reason(problem.logits.shape, labels, dtype))
    tiling = tiling or Tiling.choose(classes, labels, dtype)
    if tiling.width <= labels or classes % tiling.vector or tiling.vector * dtype.itemsize > 16:
        raise ValueError(f"{tiling} doesn't fit {labels} labels and {classes} {dtype} classes.")
    if not tiling.fits():
        raise ValueError(f"{tiling} doesn't fit this GPU.")
    return problem, tiling
