"""Trains a stock Flax model twice, as it stands and through `jrnn.fuse`, and times both.

The model reads scikit-learn's handwritten digits pixel by pixel, and knows nothing of jrnn. Both
runs start from the same weights and see the same batches, so their losses differ only by rounding.
Without a GPU they are the same program.

    python examples/fuse_flax.py
"""

import argparse
import functools
import time

import flax.linen as nn
import jax
import numpy as np
import optax
from sequential_digits import load

import jrnn

BATCH_SIZE = 100
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3))


class Classifier(nn.Module):
    units: int

    @nn.compact
    def __call__(self, images):
        pixels = images.reshape(len(images), -1, 1)
        last_state, _ = nn.RNN(nn.GRUCell(self.units))(pixels, return_carry=True)
        return nn.Dense(10)(last_state)


def train(apply, variables, images, labels, batches):
    """Takes one step for each row of indices in `batches`, and returns the loss of each step."""

    def loss(variables, batch):
        logits = apply(variables, images[batch])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[batch]).mean()

    def step(state, batch):
        variables, optimizer_state = state
        value, gradients = jax.value_and_grad(loss)(variables, batch)
        updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
        return (optax.apply_updates(variables, updates), optimizer_state), value

    return jax.lax.scan(step, (variables, OPTIMIZER.init(variables)), batches)[1]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--units", type=int, default=128)
    arguments = parser.parse_args(argv)
    if arguments.epochs < 1 or arguments.units < 1:
        parser.error("--epochs and --units must be at least 1")

    random = np.random.default_rng(0)
    (images, labels), _ = load(random)
    orders = [random.permutation(len(labels)) for _ in range(arguments.epochs)]
    data = jax.device_put((images, labels, np.reshape(orders, (-1, BATCH_SIZE))))

    model = Classifier(arguments.units)
    variables = jax.jit(model.init)(jax.random.key(0), images[:1])
    fused = jrnn.fuse(model.apply)  # the only change
    print(jrnn.explain(fused, variables, images[:BATCH_SIZE]))

    for name, apply in [("as it stands", model.apply), ("with jrnn.fuse", fused)]:
        start = time.perf_counter()
        program = jax.jit(functools.partial(train, apply)).lower(variables, *data).compile()
        compiled = time.perf_counter()
        losses = np.asarray(program(variables, *data))  # which waits for the device
        trained = time.perf_counter()
        first, last = losses.reshape(arguments.epochs, -1).mean(axis=1)[[0, -1]]
        print(
            f"{name}: loss {first:.4f} in the first epoch and {last:.4f} in the last; "
            f"{trained - compiled:.2f} s to train, after {compiled - start:.1f} s to compile"
        )


if __name__ == "__main__":
    main()
