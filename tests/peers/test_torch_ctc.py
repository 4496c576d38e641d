"""`ctc_loss` against PyTorch's, in float64 on the CPU."""

import numpy as np
import pytest
import torch

from tests.ctc.batches import loss_and_gradient, random_batch
from tests.support import assert_close


def from_torch(batch, weights, blank_id, zero_infinity=False):
    logits = torch.tensor(batch.logits, dtype=torch.float64, requires_grad=True)
    losses = torch.nn.functional.ctc_loss(
        logits.log_softmax(-1).transpose(0, 1),
        *(torch.tensor(array, dtype=torch.int64) for array in batch[1:]),
        blank=blank_id,
        reduction="none",
        zero_infinity=zero_infinity,
    )
    losses.backward(torch.tensor(weights))
    return losses.detach().numpy(), logits.grad.numpy()


@pytest.mark.parametrize(
    ("shape", "blank_id"),
    [((6, 50, 3, 20), 0), ((4, 30, 29, 12), 28), ((3, 64, 700, 9), 5)],
    ids=str,
)
def test_losses_and_weighted_gradients(implementation, shape, blank_id):
    batch = random_batch(*shape, scale=2, blank_id=blank_id)
    weights = np.linspace(-1, 2, shape[0])
    result = loss_and_gradient(batch, implementation, weights, blank_id=blank_id)
    assert_close(result, from_torch(batch, weights, blank_id), 1e-5)


def test_zero_infinity(implementation):
    batch, weights = random_batch(), np.ones(4)
    batch.logit_lengths[0] = 2
    result = loss_and_gradient(batch, implementation, weights, zero_infinity=True)
    assert result[0][0] == 0
    assert_close(result, from_torch(batch, weights, 0, zero_infinity=True), 1e-5)
