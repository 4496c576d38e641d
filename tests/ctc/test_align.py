"""Forced alignment, against enumeration and a float64 Viterbi recursion."""

import functools
import itertools
import math
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import jrnn
from jrnn.ctc import _align, _viterbi
from tests.ctc import oracles
from tests.ctc.batches import FRAMES, LABELS, padded, random_batch, seeded, small_batches


def spans(path, blank_id):
    """The starts and the ends of the runs of labels."""
    edges = [0, *itertools.accumulate(len(list(run)) for _, run in itertools.groupby(path))]
    runs = [(start, end) for start, end in itertools.pairwise(edges) if path[start] != blank_id]
    return [start for start, _ in runs], [end for _, end in runs]


def fill(values, size):
    return [*values, *[-1] * (size - len(values))]


def check_against_enumeration(batch, blank_id, implementation):
    found = batch.call(jrnn.ctc_align, blank_id=blank_id, implementation=implementation)
    alignments = zip(*jax.device_get(found), strict=True)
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
def test_equals_enumeration(implementation, batch):
    check_against_enumeration(batch, 1, implementation)


def test_equals_enumeration_when_many_paths_tie(implementation):
    rng = np.random.default_rng(0)
    for labels in [[0], [0, 2], [2, 2], [0, 0, 2], [0, 2, 0]] * 4:
        rows = [(rng.permuted([[0, 0, -1]] * FRAMES, axis=1), labels) for _ in range(4)]
        check_against_enumeration(padded(*rows), 1, implementation)


@pytest.mark.parametrize("mask", [-1e9, -1e30])
def test_a_label_that_is_masked_in_all_frames_is_placed_as_under_a_mild_mask(implementation, mask):
    for logits in 3 * np.random.default_rng(0).standard_normal((5, 4, FRAMES, 3), np.float32):
        batch = padded(*zip(logits, [[2, 0], [2], [0, 2, 0], [2, 2]], strict=True))
        batch.logits[..., 2] = -60
        paths = [oracles.all_paths(row, 1)[tuple(labels)] for row, labels in batch.rows()]
        batch.logits[..., 2] = mask
        found = batch.call(jrnn.ctc_align, blank_id=1, implementation=implementation)
        assert_array_equal(found.path, [max(scores, key=scores.get) for scores in paths])
        assert_allclose(found.scores, mask * np.array([1, 1, 1, 2]), rtol=1e-6)


@pytest.mark.slow
def test_long_rows_get_the_very_best_path():
    batch = random_batch(1, 6000, 8, 3000, scale=3)
    alignment = jax.device_get(batch.call(jrnn.ctc_align))
    log_probs, path = oracles.log_probabilities(batch.logits[0]), alignment.path[0]
    best = oracles.textbook_forward(log_probs, batch.labels[0], join=np.maximum)[0][-1, -2:].max()
    assert oracles.spell(path) == tuple(batch.labels[0])
    assert_allclose(log_probs[range(6000), path].sum(), best, rtol=0, atol=1e-4)
    assert_allclose(alignment.scores[0], best, rtol=1e-5)
    assert_array_equal([alignment.starts[0], alignment.ends[0]], spans(path, 0))


def test_the_score_has_the_gradient_of_its_path():
    logits = random_batch().logits[0]
    gradient, path = jax.jit(
        jax.grad(lambda x: jrnn.ctc_align(x, [1, 2])[1::-1], has_aux=True),
    )(logits)
    softmax = np.exp(oracles.log_probabilities(logits))
    assert_allclose(gradient, np.eye(3)[path] - softmax, atol=1e-5)


def test_ties_go_to_the_label_and_to_staying_on_it():
    assert jrnn.ctc_align(np.zeros((6, 3)), [1, 2, 2]).path.tolist() == [1, 2, 0, 2, 2, 2]


@pytest.mark.slow
def test_a_class_that_no_path_uses_has_no_say_in_ties():
    batch = random_batch(32, 30, 3, 22)
    batch.logits[:] = batch.logits.round()
    other = np.random.default_rng(0).uniform(-3, -1, (32, 30, 1)).astype(np.float32)
    other += batch.logits.max(axis=-1, keepdims=True)
    wider = batch._replace(logits=np.concatenate([batch.logits, other], axis=-1))
    assert_array_equal(wider.call(jrnn.ctc_align).path, batch.call(jrnn.ctc_align).path)


@pytest.mark.parametrize("segment", [pytest.param(3, marks=pytest.mark.slow), 7])
def test_segments_give_the_same_path_as_the_whole(segment, monkeypatch):
    batch = random_batch(32, 30, 3, 22)
    batch.logits[:] = batch.logits.round()  # ties
    batch.labels[:8] = np.arange(22) % 2 + 1  # paths that spell a label at almost every frame
    batch.label_lengths[:8] = batch.logit_lengths[:8].clip(max=22)
    whole = jax.device_get(batch.call(jrnn.ctc_align))
    assert np.isfinite(whole.scores).sum() > 16
    monkeypatch.setattr(_viterbi, "_LONGEST_SEGMENT", segment)
    rows = batch.logits, batch.logit_lengths, batch.labels, batch.label_lengths
    in_segments = jax.jit(jax.vmap(functools.partial(_align._align_row, 0, None, False)))(*rows)
    for actual, expected in zip(in_segments, whole, strict=True):
        assert_allclose(actual, expected, rtol=1e-6)


@seeded
@given(batch=small_batches())
def test_a_wildcard_is_a_class_that_scores_0_and_labels_score_their_frames(batch):
    batch.labels[batch.labels == 2] = 1000
    alignment = jax.device_get(batch.call(jrnn.ctc_align, wildcard_id=1000))
    label_scores = np.asarray(jrnn.ctc_label_scores(batch.logits, alignment))
    for row, (logits, labels) in enumerate(batch.rows()):
        log_probs = oracles.log_probabilities(logits).reshape(-1, 3).copy()
        log_probs[:, 2], classes = 0, np.minimum(labels, 2)
        paths = itertools.product(range(3), repeat=len(logits))
        spelling = [path for path in paths if oracles.spell(path) == tuple(classes)]
        best = max((log_probs[range(len(each)), each].sum() for each in spelling), default=-np.inf)
        assert_allclose(alignment.scores[row], best, rtol=1e-5, atol=1e-5)
        expected = np.zeros(LABELS)
        if best > -np.inf:
            assert oracles.spell(alignment.path[row, : len(logits)]) == tuple(labels)
            runs = zip(classes, alignment.starts[row], alignment.ends[row], strict=False)
            expected[: len(labels)] = [log_probs[start:end, n].mean() for n, start, end in runs]
        assert_allclose(label_scores[row], expected, rtol=1e-5, atol=1e-5)


def test_label_scores_refuse_another_alignment():
    logits = np.zeros((2, 4, 3), np.float32)
    alignment = jrnn.CTCAlignment(np.zeros((2, 4), int), np.zeros(2), *np.zeros((2, 2, 1), int))
    with pytest.raises(jrnn.ShapeError, match=r"alignment\.path.*time_major"):
        jrnn.ctc_label_scores(logits, alignment, time_major=True)
    with pytest.raises(TypeError, match="what ctc_align returned"):
        jrnn.ctc_label_scores(logits, alignment.path)


@pytest.mark.parametrize("name", ["ctc_align", "ctc_loss"])
def test_an_hour_holds_no_array_of_every_label_at_every_frame(name):
    logits, labels = np.zeros((180_000, 32), np.float32), np.ones(50_000, np.int32)
    on_scan = functools.partial(getattr(jrnn, name), implementation="scan")
    text = jax.jit(on_scan).lower(logits, labels).as_text()
    shapes = [map(int, shape.split("x")) for shape in re.findall(r"tensor<([\dx]*\d)x", text)]
    assert 180_000 * 32 <= max(map(math.prod, shapes)) < 180_000 * 200
