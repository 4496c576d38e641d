"""Forced alignment, against enumeration and a float64 Viterbi recursion."""

import itertools

import jax
import numpy as np
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import jrnn
from tests.ctc import oracles
from tests.ctc.batches import FRAMES, LABELS, padded, random_batch, seeded, small_batches


def spans(path, blank_id):
    """The starts and the ends of the runs of labels."""
    edges = [0, *itertools.accumulate(len(list(run)) for _, run in itertools.groupby(path))]
    runs = [(start, end) for start, end in itertools.pairwise(edges) if path[start] != blank_id]
    return [start for start, _ in runs], [end for _, end in runs]


def fill(values, size):
    return [*values, *[-1] * (size - len(values))]


def check_against_enumeration(batch, blank_id):
    alignments = zip(*jax.device_get(batch.call(jrnn.ctc_align, blank_id=blank_id)), strict=True)
    for (logits, labels), (path, score, starts, ends) in zip(batch.rows(), alignments, strict=True):
        scores = oracles.all_paths(logits, blank_id).get(tuple(labels))
        found = tuple(path[: len(logits)]) if scores else ()
        best = max(scores.values()) if scores else -np.inf
        assert_allclose(score, best, rtol=1e-5, atol=1e-5)
        assert not scores or scores[found] > best - 1e-5
        assert_array_equal(path, fill(found, FRAMES))
        assert_array_equal([starts, ends], [fill(each, LABELS) for each in spans(found, blank_id)])


@seeded
@given(batch=small_batches(blank_id=1))
def test_equals_enumeration(batch):
    check_against_enumeration(batch, blank_id=1)


def test_equals_enumeration_when_many_paths_tie():
    rng = np.random.default_rng(0)
    for labels in [[0], [0, 2], [2, 2], [0, 0, 2], [0, 2, 0]] * 4:
        rows = [(rng.permuted([[0, 0, -1]] * FRAMES, axis=1), labels) for _ in range(4)]
        check_against_enumeration(padded(*rows), blank_id=1)


def test_long_rows_get_the_very_best_path():
    batch = random_batch(1, 4000, 8, 500, scale=3)
    alignment = jax.device_get(batch.call(jrnn.ctc_align))
    log_probs, path = oracles.log_probabilities(batch.logits[0]), alignment.path[0]
    best = oracles.textbook_forward(log_probs, batch.labels[0], join=np.maximum)[0][-1, -2:].max()
    assert oracles.spell(path) == tuple(batch.labels[0])
    assert_allclose(log_probs[range(4000), path].sum(), best, rtol=0, atol=1e-4)
    assert_allclose(alignment.scores[0], best, rtol=1e-5)
    assert_array_equal([alignment.starts[0], alignment.ends[0]], spans(path, 0))


def test_the_score_has_the_gradient_of_its_path():
    logits = random_batch().logits[0]
    gradient, path = jax.jit(
        jax.grad(lambda x: jrnn.ctc_align(x, [1, 2])[1::-1], has_aux=True),
    )(logits)
    softmax = np.exp(oracles.log_probabilities(logits))
    assert_allclose(gradient, np.eye(3)[path] - softmax, atol=1e-5)
