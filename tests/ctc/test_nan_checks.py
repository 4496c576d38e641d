"""On good input no CTC function makes a NaN, even one that it drops: JAX's checks stay quiet."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jrnn
from tests.ctc.batches import Batch


def hard_batch():
    """Padding, a forbidden class, a frame that forbids all, and a row too short for its labels."""
    logits = np.random.default_rng(0).standard_normal((4, 3, 3), np.float32)
    logits[0, 1, 2] = logits[1, 0] = -np.inf
    labels = np.int32([[1, 2], [1, -1], [2, 2], [1, 0]])
    return Batch(logits, labels, np.int32([3, 3, 2, 2]), np.int32([2, 1, 2, 1]))


def loss(batch):
    return batch.call(jrnn.ctc_loss, implementation="scan")


def optax_loss(batch):
    frames = jnp.arange(3)[None] >= batch.logit_lengths[:, None]
    labels = jnp.arange(2)[None] >= batch.label_lengths[:, None]
    return jrnn.interop.optax_ctc_loss(batch.logits, frames, batch.labels, labels)


def greedy(batch):
    return jrnn.ctc_greedy_decode(batch.logits, logit_lengths=batch.logit_lengths).scores


def beam_search(batch):
    return jrnn.ctc_beam_search(
        batch.logits, logit_lengths=batch.logit_lengths, beam_width=6
    ).scores


def align(batch):
    alignment = batch.call(jrnn.ctc_align, wildcard_id=3, implementation="scan")
    return alignment.scores + jrnn.ctc_label_scores(batch.logits, alignment)[:, 0]


def with_gradient(function):
    def both(batch):
        scores, pull_back = jax.vjp(lambda x: function(batch._replace(logits=x)), batch.logits)
        return function(batch), *pull_back(jnp.ones_like(scores))

    return both


@pytest.mark.parametrize(
    "function",
    [
        loss,
        beam_search,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (optax_loss, greedy, align)),
    ],
)
def test_checkify_is_quiet(function):
    checked = checkify.checkify(with_gradient(function), checkify.float_checks)
    error, (_, gradient) = jax.jit(checked)(hard_batch())
    assert error.get() is None
    assert np.isfinite(gradient).all()


@pytest.mark.slow
@pytest.mark.parametrize("function", [loss, optax_loss, greedy, beam_search, align])
def test_debug_nans_is_quiet_at_every_operation(function):
    batch = jax.tree.map(lambda array: array[None], hard_batch())
    with jax.debug_nans(), jax.disable_jit():
        _, gradient = jax.vmap(with_gradient(function))(batch)  # vmap hides the lengths' values
    assert np.isfinite(gradient).all()
