"""`interop.optax_ctc_loss` against `optax.ctc_loss`."""

import functools

import jax
import numpy as np
import optax
import pytest

import jrnn
from tests.ctc.batches import random_batch
from tests.support import assert_close

BATCH = random_batch(blank_id=1)
LABEL_PADDINGS = np.float32([[0, 1, 1], [0, 0, 1], [1, 1, 1], [0, 0, 1]])
AT_END = np.float32([[0, 0, 0, 0, 0], [0, 0, 0, 1, 1], [0, 1, 1, 1, 1], [0, 0, 0, 0, 1]])
ANYWHERE = np.float32([[0, 1, 0, 1, 0], [1, 1, 0, 0, 0], [1, 1, 1, 1, 1], [0, 0, 1, 0, 0]])


@functools.partial(jax.jit, static_argnums=0)
def gradient_and_losses(function, logit_paddings, label_paddings):
    def loss(logits):
        losses = function(logits, logit_paddings, BATCH.labels, label_paddings, blank_id=1)
        return losses.sum(), losses

    return jax.grad(loss, has_aux=True)(BATCH.logits)


def from_optax(logit_paddings):
    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        return gradient_and_losses(optax.ctc_loss, logit_paddings, LABEL_PADDINGS)


@pytest.mark.parametrize("paddings", [AT_END, ANYWHERE], ids=["at the end", "anywhere"])
def test_equals_optax(paddings):
    gradient, losses = from_optax(paddings)
    traced = gradient_and_losses(jrnn.interop.optax_ctc_loss, paddings, LABEL_PADDINGS)
    assert_close(traced, (gradient, losses), 1e-5)
    concrete = jrnn.interop.optax_ctc_loss(
        BATCH.logits, paddings.astype(bool), BATCH.labels, LABEL_PADDINGS.astype(int), blank_id=1
    )
    assert_close(concrete, losses, 1e-5)


def test_bad_traced_paddings_give_nan():
    logit_paddings, label_paddings = AT_END.copy(), LABEL_PADDINGS.copy()
    logit_paddings[0, 4], label_paddings[1] = 0.5, [0, 1, 0]
    gradient, losses = gradient_and_losses(
        jrnn.interop.optax_ctc_loss, logit_paddings, label_paddings
    )
    assert np.isnan(losses).tolist() == [True, True, False, False]
    assert not gradient[:2].any()
