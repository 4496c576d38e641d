"""The likeliest path on the fused kernels, with `_viterbi` as its twin where they can't run."""

import dataclasses
import functools
import math

import jax
from jax import Array

from jrnn._dispatch import symbolic_reason
from jrnn._logits._frames import result_type
from jrnn._transforms import apply_kernel
from jrnn.ctc import _viterbi
from pallas_kernels.ctc import Problem, alignment

_Paths = tuple[Array, Array]  # whether each row has one, and its columns


def unsupported_reason(logits: Array, labels: Array) -> str | None:
    """Why the kernels can't take logits `[..., T, V]` and labels `[..., N]`, or None."""
    if reason := symbolic_reason(logits.shape, labels.shape):
        return reason
    shape = math.prod(logits.shape[:-2]), *logits.shape[-2:]
    return alignment.unsupported_reason(shape, labels.shape[-1], result_type(logits.dtype))


def best_path(
    log_probs: Array, labels: Array, logit_length: Array, label_length: Array, *, blank_id: int
) -> _Paths:
    """`_viterbi.best_path`, of one row. `vmap` makes one batch of the rows that it maps over."""
    rows = Problem(log_probs[None], labels[None], logit_length[None], label_length[None])
    possible, columns = apply_kernel(_BestPath(blank_id), None, rows)
    return possible[0], columns[0]


@dataclasses.dataclass(frozen=True)
class _BestPath:
    """A `KernelOp` whose rows share nothing, and whose results have no derivative."""

    blank_id: int

    def reference(self, _: None, rows: Problem[Array]) -> _Paths:
        on_scan = functools.partial(_viterbi.best_path, blank_id=self.blank_id)
        return jax.vmap(on_scan)(rows.logits, rows.labels, rows.label_lengths)

    def value(self, _: None, rows: Problem[Array]) -> _Paths:
        return alignment.best_path(rows, blank_id=self.blank_id)

    def forward(self, _: None, rows: Problem[Array]) -> tuple[_Paths, None]:
        return self.value(None, rows), None

    def backward(
        self, _: None, rows: Problem[Array], residuals: None, d_paths: _Paths
    ) -> tuple[None, None]:
        return None, None
