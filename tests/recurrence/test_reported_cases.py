"""Inputs that other libraries got wrong. Each test names the report that it was reduced from."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from jrnn._self_check._gate import kernel_type
from tests.recurrence import reference
from tests.recurrence.helpers import (
    all_finite,
    assert_equal,
    bits,
    differentiator,
    normal,
    random_params,
    random_state,
    runner,
    take,
)
from tests.support import assert_close, tolerance

LSTM = jrnn.LSTMCell(4)
BILSTM = jrnn.Bidirectional(LSTM)
BILSTM_PARAMS = random_params(BILSTM, 3)


@functools.cache
def run_bilstm(implementation):
    """Shared, so that the tests on a batch of 8 by 5 compile once."""
    return runner(BILSTM, implementation=implementation)


def test_an_empty_row_keeps_its_state(implementation):
    """jax#17966"""
    params, xs, state = random_params(LSTM, 3), normal(2, 5, 3), random_state(LSTM, (2,))
    engine = differentiator(LSTM, implementation=implementation)
    (final, _), gradients = engine(params, xs, state, lengths=np.array([0, 3]))
    assert_equal(take(final, 0), take(state, 0))
    assert_close(final, reference.run(LSTM, params, xs, state, lengths=[0, 3])[0])
    assert all_finite(gradients)


def test_each_padded_row_equals_its_unpadded_run(implementation):
    """jax#15183"""
    lengths, xs = np.array([4, 5, 4, 1, 1, 1, 1, 1]), normal(8, 5, 3)
    xs[np.arange(5) >= lengths[:, None]] = np.nan
    state, ys = run_bilstm(implementation)(BILSTM_PARAMS, xs, lengths=lengths)
    for row, length in enumerate(lengths):
        alone = reference.run(BILSTM, BILSTM_PARAMS, xs[None, row, :length])
        assert_close((take(state, row), np.asarray(ys)[row, :length]), take(alone, 0))


def test_final_states_are_the_outputs_at_each_end(implementation):
    """flax#3208"""
    lengths = np.array([4, 2] * 4)
    engine = run_bilstm(implementation)
    (forward, backward), ys = engine(BILSTM_PARAMS, normal(8, 5, 3), lengths=lengths)
    assert_equal(forward.h, np.asarray(ys)[np.arange(8), lengths - 1, :4])
    assert_equal(backward.h, np.asarray(ys)[:, 0, 4:])


def test_it_does_not_matter_where_the_padding_is(implementation):
    """flax#3507"""
    mask, xs = bits("11100", "00111", "10101"), np.full((3, 5, 3), np.nan, np.float32)
    steps = normal(3, 3)
    xs[mask] = np.tile(steps, (3, 1))
    state, ys = run_bilstm(implementation)(BILSTM_PARAMS, xs, mask=mask)
    expected = reference.run(BILSTM, BILSTM_PARAMS, np.stack([steps] * 3))
    assert_close((state, np.asarray(ys)[mask].reshape(3, 3, 8)), expected)


def test_time_major_is_the_transpose_of_batch_major(implementation):
    """tensorflow#39635"""
    xs = normal(3, 2, 3)
    engine = run_bilstm(implementation).__wrapped__
    state, ys = engine(BILSTM_PARAMS, xs.swapaxes(0, 1), time_major=True)
    assert_equal((state, np.swapaxes(ys, 0, 1)), engine(BILSTM_PARAMS, xs))
    assert_close(np.swapaxes(ys, 0, 1), reference.run(BILSTM, BILSTM_PARAMS, xs)[1])


def test_the_candidate_bias_is_inside_the_reset_product(implementation):
    """flax#5594"""
    cell = jrnn.GRUCell(1)
    params = jax.tree.map(np.zeros_like, random_params(cell, 1))
    params["candidate_bias"] += 1
    h, _ = jrnn.run(cell, params, np.zeros((1, 1, 1), np.float32), implementation=implementation)
    assert_close(h, np.array([[0.2310586]]))


def test_surplus_axes_are_refused_and_two_batch_axes_work(implementation):
    """Seen in Flax 0.12."""
    run = functools.partial(jrnn.run, LSTM, BILSTM_PARAMS[0], implementation=implementation)
    xs, lengths = normal(4, 5, 3), np.array([5, 2, 0, 3])
    with pytest.raises(jrnn.ShapeError, match=r"lengths has shape \(4, 1\).*lengths\[:, 0\]"):
        run(xs, lengths=lengths[:, None])
    with pytest.raises(jrnn.ShapeError, match=r"state.h has shape \(1, 4, 4\).*state.h\[0\]"):
        run(xs, random_state(LSTM, (1, 4)))

    result = jax.jit(run)(xs.reshape(2, 2, 5, 3), lengths=lengths.reshape(2, 2))
    flat = reference.run(LSTM, BILSTM_PARAMS[0], xs, lengths=lengths)
    assert_close(result, jax.tree.map(lambda leaf: leaf.reshape(2, 2, *leaf.shape[1:]), flat))


def test_recurrent_dropout_leaves_the_memory_cell_alone(implementation):
    """tensorflow#11650"""
    cell = jrnn.LSTMCell(16, recurrent_dropout=0.5)
    params, xs, state = random_params(cell, 3), normal(2, 5, 3), random_state(cell, (2,))
    params["bias"][:16], params["bias"][16:32] = -100, 100  # input gate 0, forget gate 1
    engine = runner(cell, implementation=implementation)
    first, again, other = (
        engine(params, xs, state, dropout_key=jax.random.key(seed)) for seed in (0, 0, 1)
    )
    assert_close(first[0].c, state.c, 1e-6)
    assert_equal(first, again)
    assert not np.allclose(first[1], other[1], atol=1e-2)


def check_two_chunks_equal_the_whole(implementation, steps, hidden_size):
    cell = jrnn.LSTMCell(hidden_size)
    params, xs = random_params(cell, 4), normal(2, steps, 4)
    engine, start = runner(cell, implementation=implementation), cell.initial_state((2,))
    middle, first = engine(params, xs[:, : steps // 2], start)
    end, second = engine(params, xs[:, steps // 2 :], middle)
    assert_close((end, np.concatenate([first, second], axis=1)), engine(params, xs, start))


@pytest.mark.slow
def test_a_very_long_sequence_equals_its_chunks(implementation, request):
    """pytorch#133751"""
    simulated = implementation == "pallas" and not request.config.getoption("--gpu")
    check_two_chunks_equal_the_whole(implementation, *((12, 4) if simulated else (65536, 128)))


@pytest.mark.gpu
def test_offsets_past_two_to_the_31_do_not_wrap(kernels):
    """pytorch/rl#3818: the outputs have 2**31 + 2**20 elements."""
    cell, batch, steps = jrnn.ElmanCell(128), 8196, 2048
    params = random_params(cell, 1)
    rows, dtype = np.array([0, batch // 2, batch - 1]), kernel_type("bfloat16")

    @jax.jit
    def some_rows(xs):
        _, ys = jrnn.run(cell, params, xs, dtype=dtype, implementation="pallas")
        return jnp.stack([ys[row] for row in rows])

    xs = normal(batch, steps, 1)
    assert_close(some_rows(xs), reference.run(cell, params, xs[rows])[1], tolerance(dtype))
