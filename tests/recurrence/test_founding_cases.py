"""The failures of other libraries that jrnn exists to avoid.

They run at their real sizes on scan and on a GPU, and at small ones in the kernel simulator.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jrnn
from tests.recurrence import reference
from tests.recurrence.helpers import (
    all_finite,
    assert_equal,
    differentiator,
    in_float64,
    normal,
    random_params,
    runner,
    take,
)
from tests.support import assert_close, tolerance


@pytest.fixture
def real_size(implementation, request):
    return implementation == "scan" or request.config.getoption("--gpu")


def padded_tokens(batch):
    """Embedded tokens, and the mask of those that aren't the padding token 0."""
    tokens = np.random.default_rng(0).integers(0, 5, (batch, 5))
    return normal(5, 32)[tokens], tokens != 0


def test_a_large_masked_batch_split_over_devices(implementation, real_size):
    cell = jrnn.LSTMCell(32)
    params, (xs, mask) = random_params(cell, 32), padded_tokens(12928 if real_size else 8)
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    with jax.set_mesh(mesh):
        rows = jax.device_put((xs, mask), NamedSharding(mesh, PartitionSpec("data")))
        result = runner(cell, implementation=implementation)(params, rows[0], mask=rows[1])
    assert result[1].sharding.spec[0] == "data"
    assert_close(result, in_float64(runner(cell, implementation="scan"), params, xs, mask=mask))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [12928, 100_000])
def test_a_large_masked_batch_has_the_right_gradients_on_the_kernel(batch):
    cell = jrnn.LSTMCell(32)
    params, (xs, mask) = random_params(cell, 32), padded_tokens(batch)
    truth = in_float64(differentiator(cell, implementation="scan"), params, xs, mask=mask)
    assert_close(differentiator(cell, implementation="pallas")(params, xs, mask=mask), truth)


@pytest.mark.slow
def test_a_batch_of_100_000_on_scan():
    cell = jrnn.LSTMCell(32)
    params, (xs, mask) = random_params(cell, 32), padded_tokens(100_000)
    result = runner(cell, implementation="scan")(params, xs, mask=mask)
    rows = np.arange(99, 100_000, 999)
    assert_close(take(result, rows), reference.run(cell, params, xs[rows], mask=mask[rows]))


@pytest.mark.slow
@pytest.mark.parametrize("masked", [True, False])
def test_one_unit_on_long_sequences_trains(masked, implementation, real_size):
    batches, batch, steps = (210, 32, 700) if real_size else (20, 8, 6)
    cell, optimizer = jrnn.LSTMCell(1), optax.rmsprop(1e-2)
    xs = normal(batches, batch, steps, 3)
    mask = xs[..., 1] < 1 if masked else None
    requested = "scan" if implementation == "scan" else None  # the kernel must be the default

    def loss(params, xs, mask):
        _, ys = jrnn.run(cell, params, xs, mask=mask, implementation=requested)
        return jnp.mean((ys - jnp.tanh(xs[..., :1]) / 2) ** 2)

    @jax.jit
    def epoch(params, xs, mask):
        def update(carry, batch):
            params, optimizer_state = carry
            value, gradients = jax.value_and_grad(loss)(params, *batch)
            updates, optimizer_state = optimizer.update(gradients, optimizer_state)
            return (optax.apply_updates(params, updates), optimizer_state), value

        return jax.lax.scan(update, (params, optimizer.init(params)), (xs, mask))[1]

    params = random_params(cell, 3)
    (decision,) = jrnn.explain(loss, params, *take((xs, mask), 0))
    assert decision.implementation == implementation
    losses = np.asarray(epoch(params, xs, mask))
    assert losses[-5:].mean() < 0.8 * losses[:5].mean()


def check_evaluate_train_evaluate(cell, implementation, shape):
    """Dropout, the cell and a dense layer, inside an outer loop over two batches."""
    images = normal(2, *shape)
    labels = (images[..., -1, 0] > 0).astype(np.int32)
    params = {"cell": random_params(cell, shape[-1]), "dense": normal(cell.output_size, 10) / 10}

    def loss(params, images, labels, key=None):
        if key is not None:
            images = jnp.where(jax.random.bernoulli(key, 0.8, images.shape), images / 0.8, 0)
        state, _ = jrnn.run(cell, params["cell"], images, implementation=implementation)
        logits = state.h @ params["dense"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def evaluate(params, images):
        return jax.lax.map(lambda batch: loss(params, *batch), (images, labels)).mean()

    @jax.jit
    def train(params):
        def update(params, batch):
            gradients = jax.grad(loss)(params, *batch)
            return jax.tree.map(lambda old, slope: old - slope / 10, params, gradients), None

        return jax.lax.scan(update, params, (images, labels, jax.random.split(jax.random.key(0))))[
            0
        ]

    before = evaluate(params, images)
    with pytest.raises(jrnn.ShapeError, match="input_"):
        evaluate(params, images[..., 1:])
    assert evaluate(train(params), images) < before
    assert_equal(evaluate(params, images), before)


@pytest.mark.slow
def test_an_lstm_in_an_outer_loop_is_evaluated_before_training(implementation, real_size):
    hidden_size, shape = (128, (100, 28, 28)) if real_size else (4, (4, 3, 3))
    check_evaluate_train_evaluate(jrnn.LSTMCell(hidden_size), implementation, shape)


def test_an_lmu_in_an_outer_loop_is_evaluated_before_training():
    check_evaluate_train_evaluate(jrnn.LMUCell(128, order=32, theta=28), None, (100, 28, 28))


def test_nonsense_shapes_are_refused_and_extreme_options_stay_finite(implementation):
    options = {"peephole": True, "forget_bias": 112.67, "cell_clip": 67.12}
    with pytest.raises(jrnn.ShapeError, match="hidden_size must be at least 1"):
        jrnn.LSTMCell(0, **options)

    cell, ones = jrnn.LSTMCell(5, **options), functools.partial(np.ones, dtype=np.float16)
    params = jax.tree.map(lambda leaf: leaf.astype(np.float16), random_params(cell, 16))
    xs = normal(2, 4, 16).astype(np.float16)
    empty = jrnn.LSTMState(h=ones((2, 0)), c=ones((2, 0)))
    run = functools.partial(jrnn.run, cell, implementation=implementation)
    for name, arguments in {
        "state.h": (params, xs, empty),
        "input_kernel": (params | {"input_kernel": ones((16, 0))}, xs),
        "forget_peephole": (
            params | {"forget_peephole": ones(16), "output_peephole": ones(13)},
            xs,
        ),
    }.items():
        with pytest.raises(jrnn.ShapeError, match=name):
            jax.eval_shape(run, *arguments)

    result, gradients = differentiator(cell, implementation=implementation)(params, xs)
    assert_close(result, reference.run(cell, params, xs), tolerance(jnp.float16))
    assert all_finite(gradients)
