"""Greedy decoding and beam search, against enumeration and a plain search."""

import jax
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import jrnn
from tests.ctc import oracles
from tests.ctc.batches import random_batch, seeded, small_batches


def sequences(decoding):
    """The (labels, score) pairs of a flat decoding, once its padding has been checked."""
    found = []
    for labels, length, score in zip(*jax.device_get(decoding), strict=True):
        assert_array_equal(labels[length:], -1)
        found.append((tuple(labels[:length].tolist()), score))
    return found


def beams_of_each_row(batch, **options):
    beams = jrnn.ctc_beam_search(batch.logits, logit_lengths=batch.logit_lengths, **options)
    return [sequences(row) for row in zip(*jax.device_get(beams), strict=True)]


@seeded
@given(batch=small_batches())
def test_greedy_spells_the_best_path(batch):
    decoding = jrnn.ctc_greedy_decode(batch.logits, logit_lengths=batch.logit_lengths, blank_id=-2)
    for (logits, _), (labels, score) in zip(batch.rows(), sequences(decoding), strict=True):
        # XLA reads subnormal numbers as zero.
        path = np.where(abs(logits) < np.finfo(np.float32).tiny, 0, logits).argmax(axis=-1)
        assert labels == oracles.spell(path, blank_id=1)
        assert_allclose(score, oracles.log_probabilities(logits).max(axis=-1).sum(), atol=1e-5)


@seeded
@given(batch=small_batches())
def test_a_wide_beam_equals_enumeration(batch):
    beams = beams_of_each_row(batch, beam_width=32, blank_id=-1)
    for (logits, _), beam in zip(batch.rows(), beams, strict=True):
        paths = oracles.all_paths(logits, blank_id=2)
        used, unused = beam[: len(paths)], beam[len(paths) :]
        assert sorted(labels for labels, _ in used) == sorted(paths)
        assert set(unused) == {((), -np.inf)}
        scores = [score for _, score in used]
        assert scores == sorted(scores, reverse=True)
        expected = [np.logaddexp.reduce(list(paths[labels].values())) for labels, _ in used]
        assert_allclose(scores, expected, rtol=1e-5, atol=1e-5)


def check_against_plain_search(batch, width):
    beams = beams_of_each_row(batch, beam_width=width)
    for (logits, _), beam in zip(batch.rows(), beams, strict=True):
        labels, scores = zip(*oracles.prefix_search(logits, width), strict=True)
        assert tuple(labels for labels, _ in beam) == labels
        assert_allclose([score for _, score in beam], scores, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "frames", "classes", "width"),
    # With few classes, prefixes often leave the beam and return while their children stay.
    [
        (48, 40, 3, 4),
        (8, 20, 4, 1),
        (8, 12, 20, 7),
        (2, 8, 300, 3),
        (4, 12, 4, 70),
    ],
)
def test_a_narrow_beam_equals_a_search_that_tries_every_class(rows, frames, classes, width):
    batch = random_batch(rows, frames, classes)
    batch.logits[..., [0, 1, classes - 2, classes - 1]] += np.log(classes)  # repeats and merges
    check_against_plain_search(batch, width)


@pytest.mark.gpu
def test_beam_search_on_long_rows():
    check_against_plain_search(random_batch(2, 800, 32, scale=4), 16)
