"""Inputs for the CTC tests. Small cases are padded to one shape, which is compiled once."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jrnn

ROWS, FRAMES, LABELS = 4, 5, 3

seeded = settings(
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


class Batch(NamedTuple):
    logits: np.ndarray
    labels: np.ndarray
    logit_lengths: np.ndarray
    label_lengths: np.ndarray

    def call(self, function, **options):
        """Calls `ctc_loss` or `ctc_align`."""
        lengths = {"logit_lengths": self.logit_lengths, "label_lengths": self.label_lengths}
        return function(self.logits, self.labels, **lengths, **options)

    def rows(self):
        """Each row's logits and labels, without padding."""
        for logits, labels, frames, length in zip(*self, strict=True):
            yield logits[:frames], labels[:length]


def padded(*rows):
    """A batch of (logits, labels) rows, then empty ones, with NaN and bad labels as padding."""
    logits = np.full((ROWS, FRAMES, np.shape(rows[0][0])[1]), np.nan, np.float32)
    labels = np.full((ROWS, LABELS), 99, np.int32)
    lengths = np.zeros((2, ROWS), np.int32)
    for index, (row_logits, row_labels) in enumerate(rows):
        lengths[:, index] = len(row_logits), len(row_labels)
        logits[index, : len(row_logits)] = row_logits
        labels[index, : len(row_labels)] = row_labels
    return Batch(logits, labels, *lengths)


def random_batch(rows=ROWS, frames=FRAMES, classes=3, labels=LABELS, *, scale=1.0, blank_id=0):
    """A full first row, then ragged ones. Each has at most half as many labels as frames."""
    rng = np.random.default_rng(0)
    logit_lengths = np.append(frames, rng.integers((frames + 1) // 2, frames + 1, rows - 1))
    label_lengths = np.append(labels, rng.integers(0, labels + 1, rows - 1))
    return Batch(
        scale * rng.standard_normal((rows, frames, classes), np.float32),
        (rng.integers(1, classes, (rows, labels), np.int32) + blank_id) % classes,
        logit_lengths.astype(np.int32),
        np.minimum(label_lengths, (logit_lengths + 1) // 2).astype(np.int32),
    )


def small_batches(blank_id=0):
    """Hypothesis's batches of three classes, rich in ties, forbidden classes and empty rows."""
    values = st.sampled_from([0.0, -1.0, -np.inf]) | st.floats(-8, 8, width=32)
    logits = arrays(np.float32, st.tuples(st.integers(0, FRAMES), st.just(3)), elements=values)
    labels = st.lists(st.sampled_from(sorted({0, 1, 2} - {blank_id % 3})), max_size=LABELS)
    return st.tuples(*[st.tuples(logits, labels)] * ROWS).map(lambda rows: padded(*rows))


def loss_and_gradient(batch, implementation, weights=None, **options):
    """The losses, and the gradient of their weighted sum, with every array traced."""
    weights = np.ones(np.shape(batch.logit_lengths)) if weights is None else np.array(weights)
    return jax.device_get(_pull_back(batch, weights, implementation=implementation, **options))


@functools.partial(jax.jit, static_argnames=("implementation", "blank_id", "zero_infinity"))
def _pull_back(batch, weights, **options):
    losses, pull_back = jax.vjp(
        lambda logits: batch._replace(logits=logits).call(jrnn.ctc_loss, **options), batch.logits
    )
    return losses, pull_back(weights.astype(losses.dtype))[0]


def expected_loss_and_gradient(batch, oracle, blank_id=0):
    """An oracle's answers for each row, as arrays like the batch's."""
    losses, gradient = np.zeros(len(batch.logits)), np.zeros(batch.logits.shape)
    for index, (logits, labels) in enumerate(batch.rows()):
        losses[index], gradient[index, : len(logits)] = oracle(logits, labels, blank_id)
    return losses, gradient
