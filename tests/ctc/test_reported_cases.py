"""Small inputs that other libraries got wrong, each named with its public report."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jrnn
from tests.ctc import oracles
from tests.ctc.batches import Batch, loss_and_gradient, padded, random_batch
from tests.support import assert_close

LN3 = np.log(3)


def uniform(frames):
    return np.zeros((frames, 3), np.float32)


def assert_near(actual, expected):
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("length", [255, 256, 257])
def test_label_lengths_around_256_from_strided_arrays(implementation, length):
    wide = random_batch(1, 1000, 10, 2 * length)
    batch = Batch(wide.logits[:, ::2], wide.labels[:, ::2], np.int32([500]), np.int32([length]))
    assert not batch.logits.flags.contiguous
    losses, gradient = loss_and_gradient(batch, implementation)
    expected_loss, expected = oracles.textbook_loss(batch.logits[0], batch.labels[0])
    assert_close(losses[0], expected_loss, 1e-5)
    assert_close(gradient[0], expected, 1e-4)


def test_a_certain_row_is_not_negative(implementation):  # optax#1771
    losses, _ = loss_and_gradient(padded(([[0, 17], [0, 17]], [1])), implementation)
    assert 0 <= losses[0] < 1e-6


def test_no_labels_beside_a_normal_row(implementation):  # pytorch#18215
    losses, gradient = loss_and_gradient(
        padded((uniform(2), []), (uniform(2), [1])), implementation
    )
    assert_near(losses[:2], [2 * LN3, LN3])
    assert_near(gradient[0, :2], [[-2 / 3, 1 / 3, 1 / 3]] * 2)


def test_no_frames(implementation):  # pytorch#123193
    losses, gradient = loss_and_gradient(
        padded((uniform(0), []), (uniform(0), [1])), implementation
    )
    assert_array_equal(losses[:2], [0, np.inf])
    assert_array_equal(gradient, 0)


def test_a_repeat_needs_a_frame_between(implementation):  # pytorch#31557, pytorch#21680
    batch = padded((uniform(2), [1, 1]), (uniform(3), [1, 1]))
    losses, gradient = loss_and_gradient(batch, implementation)
    assert_near(losses[:2], [np.inf, 3 * LN3])
    assert_array_equal(gradient[0], 0)
    assert_near(gradient[1, :3], 1 / 3 - np.eye(3)[[1, 0, 1]])


def test_rows_are_weighted(implementation):  # pytorch#11750
    batch = padded((uniform(3), [1]), (uniform(3), [2, 1]))
    _, plain = loss_and_gradient(batch, implementation)
    _, weighted = loss_and_gradient(batch, implementation, weights=[2.0, -3.0, 1.0, 1.0])
    assert plain[:2].any(axis=(1, 2)).all()
    assert_near(weighted[:2], [2 * plain[0], -3 * plain[1]])


def test_nan_in_padded_frames(implementation):  # tensorflow#41280
    batch = padded((uniform(2), [1]))
    assert np.isnan(batch.logits[0, 2:]).all()
    losses, gradient = loss_and_gradient(batch, implementation)
    assert_near(losses[0], LN3)
    assert_array_equal(gradient[0, 2:], 0)


@pytest.mark.slow
def test_1025_labels_in_as_many_frames(implementation):  # pytorch#27442
    labels = 1 + np.arange(1025, dtype=np.int32) % 2
    batch = Batch(uniform(1025)[None], labels[None], np.int32([1025]), np.int32([1025]))
    losses, gradient = loss_and_gradient(batch, implementation)
    assert_close(losses[0], 1025 * LN3, 1e-5)
    assert_close(gradient[0], 1 / 3 - np.eye(3)[labels], 1e-5)


def test_a_very_unlikely_label(implementation):  # tensorflow#55405
    losses, gradient = loss_and_gradient(padded(([[0, -2e5, 0]], [1])), implementation)
    assert_near(losses[0], 2e5 + np.log(2))
    assert_near(gradient[0, 0], [0.5, -1, 0.5])


def test_a_forbidden_class(implementation):  # NaN in optax 0.2.9
    losses, gradient = loss_and_gradient(padded(([[0, 0, -np.inf]] * 2, [1])), implementation)
    assert_near(losses[0], 0.2876821)
    assert_near(gradient[0, :2], [[1 / 6, -1 / 6, 0]] * 2)


@pytest.mark.parametrize("labels", [[1, 7], [0]], ids=str)
def test_a_label_out_of_range_or_blank(implementation, labels):  # pytorch#20522
    batch = padded((uniform(4), labels))
    with pytest.raises(ValueError, match="labels must be"):
        batch.call(jrnn.ctc_loss, implementation=implementation)
    losses, gradient = loss_and_gradient(batch, implementation)
    assert_array_equal(losses, [np.nan, 0, 0, 0])
    assert_array_equal(gradient, 0)


def test_float16_logits(implementation):  # tensorflow#53345
    loss = jrnn.ctc_loss(uniform(2).astype(np.float16), [1], implementation=implementation)
    assert loss.dtype == np.float32
    assert_near(loss, LN3)


def test_hessian(implementation):  # pytorch#70108
    def loss(frame):
        return jrnn.ctc_loss(frame[None], [1], implementation=implementation)

    assert_near(jax.jit(jax.hessian(loss))(uniform(1)[0]), np.eye(3) / 3 - 1 / 9)


def test_a_blank_keeps_two_runs_apart():  # tensorflow#9550
    logits = 5 * np.eye(3, dtype=np.float32)[[1, 1, 0, 1, 1]]
    assert_array_equal(jrnn.ctc_greedy_decode(logits).labels, [1, 1, -1, -1, -1])
    assert_array_equal(jrnn.ctc_beam_search(logits).labels[0], [1, 1, -1, -1, -1])


def test_a_tie_does_not_derail_the_alignment():  # pytorch/audio#4221
    logits = np.float32([[-1, 0, -1], [0, 0, -1], [-9, -9, 0]])
    assert jrnn.ctc_align(logits, [1, 2]).path.tolist() in ([1, 0, 2], [1, 1, 2])
