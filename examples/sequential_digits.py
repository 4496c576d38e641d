"""Classifies handwritten digits by reading them row by row, with Linen and an LSTM or an LMU.

The data are the 1797 images of 8 × 8 pixels that scikit-learn ships (E. Alpaydin and C. Kaynak,
Optical Recognition of Handwritten Digits). Each epoch is one `lax.scan` over batches.

    python examples/sequential_digits.py --cell lmu
"""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import jrnn

CELLS = {"lstm": jrnn.LSTMCell(128), "lmu": jrnn.LMUCell(128, order=8, theta=8.0, memory_size=8)}
BATCH_SIZE, HELD_OUT = 100, 397


class Classifier(nn.Module):
    cell: jrnn.Cell

    @nn.compact
    def __call__(self, images, *, training=False):
        rows = nn.Dropout(0.1, deterministic=not training)(images)
        state, _ = jrnn.linen.RNN(self.cell)(rows)
        return nn.Dense(10)(state.h)


def load(random):
    """The training and the held-out set, each as images `[N, 8, 8]` and labels `[N]`."""
    digits = load_digits()
    images, labels = digits.images.astype(np.float32) / 16, digits.target.astype(np.int32)
    held_out, training = np.split(random.permutation(len(labels)), [HELD_OUT])
    return (images[training], labels[training]), (images[held_out], labels[held_out])


def train_step(state, batch):
    images, labels = batch
    rngs = {"dropout": jax.random.fold_in(jax.random.key(1), state.step)}

    def loss(params):
        logits = state.apply_fn({"params": params}, images, training=True, rngs=rngs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, gradients = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=gradients), value


@jax.jit
def train_epoch(state, batches):
    state, losses = jax.lax.scan(train_step, state, batches)
    return state, losses.mean()


@jax.jit
def accuracy(state, images, labels):
    return (state.apply_fn({"params": state.params}, images).argmax(axis=-1) == labels).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cell", choices=CELLS, default="lstm")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args(argv)

    random = np.random.default_rng(0)
    (images, labels), held_out = load(random)
    model = Classifier(CELLS[arguments.cell])

    @jax.jit
    def initial_state():
        params = model.init(jax.random.key(0), images[:1])["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-2))

    state = initial_state()
    print(f"accuracy before training: {accuracy(state, *held_out):.1%}")
    for epoch in range(1, arguments.epochs + 1):
        order = random.permutation(len(labels)).reshape(-1, BATCH_SIZE)
        state, loss = train_epoch(state, (images[order], labels[order]))
        print(f"epoch {epoch}: loss {loss:.3f}")
    print(f"accuracy after training: {accuracy(state, *held_out):.1%}")


if __name__ == "__main__":
    main()
