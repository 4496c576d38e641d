"""The loss and its derivatives on both implementations, against answers found in other ways."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jrnn
from tests.ctc import oracles
from tests.ctc.batches import (
    Batch,
    expected_loss_and_gradient,
    loss_and_gradient,
    padded,
    random_batch,
    seeded,
    small_batches,
)
from tests.support import assert_close

EXACT = 1e-5  # no matmul is involved, so a GPU gets no allowance


@seeded
@given(batch=small_batches())
def test_equals_brute_force(implementation, batch):
    losses, gradient = loss_and_gradient(batch, implementation)
    expected_losses, expected = expected_loss_and_gradient(batch, oracles.brute_force_loss)
    assert_allclose(losses, expected_losses, rtol=EXACT, atol=1e-6)
    assert_allclose(gradient, expected, atol=EXACT)
    assert (losses >= 0).all()


def test_equals_optax_and_float64_with_the_blank_last(implementation):
    batch = random_batch(5, 40, 7, 13, scale=2, blank_id=6)
    result = loss_and_gradient(batch, implementation, blank_id=-1)
    assert_close(result, expected_loss_and_gradient(batch, oracles.textbook_loss, 6), EXACT)

    def optax_loss(logits):
        frame_paddings = np.float32(np.arange(40) >= batch.logit_lengths[:, None])
        label_paddings = np.float32(np.arange(13) >= batch.label_lengths[:, None])
        losses = optax.ctc_loss(logits, frame_paddings, batch.labels, label_paddings, blank_id=6)
        return losses.sum(), losses

    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        gradient, losses = jax.jit(jax.grad(optax_loss, has_aux=True))(batch.logits)
    assert_close(result, (losses, gradient), 1e-4)


def test_value_alone_in_any_layout(implementation):
    batch = random_batch()
    expected = expected_loss_and_gradient(batch, oracles.brute_force_loss)[0]

    def loss(batch, **options):
        return batch.call(jrnn.ctc_loss, implementation=implementation, **options)

    lists = Batch(batch.logits, *(array.tolist() for array in batch[1:]))
    assert_close(loss(lists), expected, EXACT)
    assert_close(loss(Batch(*(array[1] for array in batch))), expected[1], EXACT)
    square = Batch(*(array.reshape(2, 2, *array.shape[1:]) for array in batch))
    square = square._replace(logits=np.moveaxis(square.logits, 2, 0))
    assert_close(loss(square, time_major=True), expected.reshape(2, 2), EXACT)


def test_log_probabilities_are_valid_logits(implementation):
    batch = random_batch()
    normalised = batch._replace(logits=np.float32(oracles.log_probabilities(batch.logits)))
    expected = loss_and_gradient(batch, implementation)
    assert_close(loss_and_gradient(normalised, implementation), expected, EXACT)


def test_bfloat16_logits_are_computed_in_float32(implementation):
    batch = random_batch()
    batch = batch._replace(logits=batch.logits.astype(jnp.bfloat16))
    losses, gradient = loss_and_gradient(batch, implementation)
    expected_losses, expected = expected_loss_and_gradient(batch, oracles.brute_force_loss)
    assert (losses.dtype, gradient.dtype) == (jnp.float32, jnp.bfloat16)
    assert_close(losses, expected_losses, EXACT)
    assert_close(gradient, expected, 2**-8)


def test_float64_logits_are_computed_in_float64():
    batch = random_batch()
    with jax.enable_x64():
        result = loss_and_gradient(jax.tree.map(lambda x: x * np.int64(1), batch), "scan")
    assert result[0].dtype == result[1].dtype == np.float64
    assert_close(result, expected_loss_and_gradient(batch, oracles.brute_force_loss), 1e-13)


@pytest.mark.parametrize("mask", [-1e9, np.finfo(np.float32).min])
def test_a_hugely_negative_logit_acts_like_a_forbidden_class(implementation, mask):
    batch = random_batch()
    batch.logits[:, 1, 0] = mask
    result = loss_and_gradient(batch, implementation)
    expected = expected_loss_and_gradient(batch, oracles.brute_force_loss)
    usable = expected[0] < 1e8
    assert usable.sum() >= 2
    assert_close([each[usable] for each in result], [each[usable] for each in expected], EXACT)


@pytest.mark.parametrize("mask", [-2e3, -1e6, -1e9, -1e30, np.finfo(np.float32).min])
def test_a_label_that_is_masked_in_all_frames_has_the_gradient_of_a_mild_mask(implementation, mask):
    logits = random_batch().logits
    # Twice the lowest float32 would make the loss infinite.
    labels = [[1, 2], [2], [1, 2, 1], [1]] if mask < -1e38 else [[2, 2], [2], [2, 1, 2], [1]]
    batch = padded(*zip([logits[0], logits[1, :1], logits[2], logits[3]], labels, strict=True))
    mild = batch._replace(logits=batch.logits.copy())
    batch.logits[..., 2], mild.logits[..., 2] = mask, -60
    losses, gradient = loss_and_gradient(batch, implementation)
    assert_allclose(losses, expected_loss_and_gradient(batch, oracles.brute_force_loss)[0], EXACT)
    assert_close(gradient, expected_loss_and_gradient(mild, oracles.brute_force_loss)[1], EXACT)


@seeded
@given(batch=small_batches(), masks=st.tuples(*[st.sampled_from([0, -3e3, -1e6, -1e9])] * 2))
def test_masks_added_to_whole_classes_equal_brute_force(implementation, batch, masks):
    """The blank stays finite, or a path might have to stay on a masked label."""
    batch.logits[..., 0] = np.maximum(batch.logits[..., 0], -20)
    batch.logits[..., 1:] += np.float32(masks)
    losses, gradient = loss_and_gradient(batch, implementation)
    expected_losses, expected = expected_loss_and_gradient(batch, oracles.brute_force_loss)
    assert_allclose(losses, expected_losses, rtol=EXACT, atol=1e-6)
    assert_allclose(gradient, expected, atol=EXACT)


def test_a_masked_label_costs_its_mask_at_each_frame_that_it_must_fill(implementation):
    batch = padded(*[([[-np.inf, -1e9, 0]] * frames, [1]) for frames in (1, 2, 5)])
    losses, gradient = loss_and_gradient(batch, implementation)
    assert_allclose(losses, [1e9, 2e9, 5e9, 0], rtol=EXACT)
    assert_allclose(gradient[2], [[0, -1, 1]] * 5, atol=EXACT)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_poisoned_row_is_nan_and_leaves_the_others_alone(implementation, poison):
    batch = random_batch()
    clean = loss_and_gradient(batch, implementation)
    batch.logits[0, 1, 2] = poison
    losses, gradient = loss_and_gradient(batch, implementation)
    assert np.isnan(losses[0])
    assert_array_equal(losses[1:], clean[0][1:])
    assert_array_equal(gradient[1:], clean[1][1:])


def test_an_impossible_row_has_no_gradient_whatever_its_cotangent(implementation):
    batch = padded((np.zeros((1, 3)), [1, 2]), (np.full((2, 3), -np.inf), []))
    losses, gradient = loss_and_gradient(batch, implementation, weights=[np.inf, np.nan, 1, 1])
    assert_array_equal(losses, [np.inf, np.inf, 0, 0])
    assert_array_equal(gradient, 0)


def test_bad_traced_rows_are_nan_even_with_zero_infinity(implementation):
    possible, impossible = (np.zeros((2, 3)), [1]), (np.zeros((1, 3)), [1, 2])
    faults = [("logit_lengths", 6), ("logit_lengths", -1), ("label_lengths", 4)]
    faults += [("label_lengths", -1), ("labels", 3), ("labels", -1), ("labels", 0)]
    for field, value in faults:
        batch = padded(possible, impossible, possible)
        getattr(batch, field)[2] = value
        losses, gradient = loss_and_gradient(batch, implementation, zero_infinity=True)
        assert_allclose(losses, [np.log(3), 0, np.nan, 0], rtol=EXACT, err_msg=field)
        assert gradient[0].any()
        assert_array_equal(gradient[1:], 0)


@pytest.mark.parametrize(
    ("shape", "width", "lengths", "expected"),
    [
        ((0, 4, 3), 2, [], []),
        ((2, 0, 3), 1, [0, 1], [0, np.inf]),
        ((1, 2, 3), 0, [0], [2 * np.log(3)]),
        ((1, 2, 1), 2, [0], [0]),
    ],
    ids=["no rows", "no frames", "no labels", "only the blank"],
)
def test_empty_axes(implementation, shape, width, lengths, expected):
    labels = np.ones((shape[0], width), np.int32)
    batch = Batch(np.zeros(shape, np.float32), labels, None, np.int32(lengths))
    losses, gradient = loss_and_gradient(batch, implementation, weights=np.ones(shape[0]))
    assert_allclose(losses, expected, rtol=EXACT)
    assert gradient.shape == shape
    assert np.isfinite(gradient).all()


@pytest.mark.slow
def test_forward_mode_and_second_derivatives(implementation):
    batch = random_batch()
    batch.logits[0, 0, 0] = -np.inf
    batch.logits[1, batch.logit_lengths[1] :] = np.nan
    batch.logit_lengths[3], batch.label_lengths[3] = 1, 2
    direction = np.random.default_rng(1).standard_normal(batch.logits.shape, np.float32)

    def squared(logits):
        options = {"implementation": implementation, "zero_infinity": True}
        return (batch._replace(logits=logits).call(jrnn.ctc_loss, **options) ** 2).sum() / 2

    @jax.jit
    def derivatives(logits):
        def slope(logits):
            return jax.jvp(squared, (logits,), (direction,))[1]

        return jax.value_and_grad(slope)(logits), jax.jvp(
            jax.grad(squared), (logits,), (direction,)
        )

    def exact_gradient(step):
        moved = batch._replace(logits=batch.logits + step * direction.astype(float))
        losses, gradient = expected_loss_and_gradient(moved, oracles.brute_force_loss)
        return np.nan_to_num(losses, posinf=0)[:, None, None] * gradient

    (slope, reverse_curvature), (gradient, curvature) = derivatives(batch.logits)
    expected = (exact_gradient(1e-5) - exact_gradient(-1e-5)) / 2e-5
    assert_close(
        (slope, gradient), ((exact_gradient(0) * direction).sum(), exact_gradient(0)), EXACT
    )
    assert_close((curvature, reverse_curvature), (expected, expected), EXACT)


def check_against_float64(batch, implementation, limit):
    losses, gradient = loss_and_gradient(batch, implementation)
    expected_losses, expected = expected_loss_and_gradient(batch, oracles.textbook_loss)
    assert_close(losses, expected_losses, EXACT)
    assert_close(gradient, expected, limit)
    assert_array_equal(loss_and_gradient(batch, implementation)[1], gradient)


@pytest.mark.slow
def test_long_rows_keep_their_digits_on_scan():
    check_against_float64(random_batch(1, 4000, 32, 1000, scale=5), "scan", EXACT)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(32, 800, 32, 200), (256, 64, 100, 20), (2, 4000, 32, 1000), (2, 100, 50_000, 30)],
    ids=str,
)
def test_real_sizes_are_accurate_and_repeat_exactly(implementation, shape):
    check_against_float64(random_batch(*shape, scale=2), implementation, 1e-3)


@pytest.mark.default_flags
def test_rows_that_are_sliced_from_a_batch_inside_jit(implementation):
    """They take a multiple of 256 bytes, and start at no such multiple."""
    batch = random_batch(65, 7, 5, 3)
    losses = jax.jit(
        lambda batch: Batch(*(array[1:] for array in batch)).call(
            jrnn.ctc_loss, implementation=implementation
        )
    )(batch)
    assert_close(losses, expected_loss_and_gradient(batch, oracles.textbook_loss)[0][1:], EXACT)


@pytest.mark.gpu
def test_5000_labels_in_20000_frames(implementation):
    batch = random_batch(1, 20_000, 32, 5000)
    losses, gradient = loss_and_gradient(batch, implementation)
    with jax.enable_x64():
        expected = loss_and_gradient(batch._replace(logits=batch.logits.astype(float)), "scan")
    assert_close(losses, expected[0], EXACT)
    assert_close(gradient, expected[1], 1e-3)
