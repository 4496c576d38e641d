"""Defines a new gated cell, and trains it on streams of episodes, with a reset between episodes.

The task is to name the largest digit so far in the current episode. Nothing in the inputs marks
where an episode starts, so only `resets` can tell the cell. On a GPU the cell runs on the fused
kernel, forward and backward, though it says nothing of either.

    python examples/custom_cell.py
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jrnn


class LatchCell(jrnn.GatedCell):
    """One gate chooses between the state and a candidate. Each unit can hold its own gate shut."""

    num_gates = 2

    def init_unit_params(self, key, dtype):
        return {"latch": jnp.ones(self.hidden_size, dtype)}

    def gates(self, unit_params, state, from_input, from_hidden):
        keep = jax.nn.sigmoid(from_input[0] + from_hidden[0] + unit_params["latch"] * state)
        candidate = jnp.tanh(from_input[1] + from_hidden[1])
        return keep * state + (1 - keep) * candidate


DIGITS, BATCH_SIZE, STEPS = 10, 32, 48
CELL = LatchCell(32)
OPTIMIZER = optax.adam(2e-2)


def make_batch(random):
    """Digits, the steps at which episodes start, and the answers, each `[B, T]`."""
    digits = random.integers(DIGITS, size=(BATCH_SIZE, STEPS), dtype=np.int32)
    resets = random.random(digits.shape) < 0.25
    floor = DIGITS * resets.cumsum(axis=1, dtype=np.int32)  # lifts each episode above the last
    return digits, resets, np.maximum.accumulate(digits + floor, axis=1) - floor


@jax.jit
def initial_model():
    params = {
        "cell": CELL.init(jax.random.key(0), DIGITS),
        "head": jnp.zeros((CELL.output_size, DIGITS)),
    }
    return params, OPTIMIZER.init(params)


def predict(params, digits, resets):
    _, ys = jrnn.run(CELL, params["cell"], jax.nn.one_hot(digits, DIGITS), resets=resets)
    return ys @ params["head"]


@jax.jit
def train_step(params, optimizer_state, digits, resets, answers):
    def loss(params):
        logits = predict(params, digits, resets)
        return optax.softmax_cross_entropy_with_integer_labels(logits, answers).mean()

    updates, optimizer_state = OPTIMIZER.update(jax.grad(loss)(params), optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state


@jax.jit
def accuracy(params, digits, resets, answers):
    return (predict(params, digits, resets).argmax(axis=-1) == answers).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args(argv)

    random = np.random.default_rng(0)
    digits, resets, answers = make_batch(random)
    model = initial_model()
    print(*jrnn.explain(predict, model[0], digits, resets), sep="\n")
    for _ in range(arguments.steps):
        model = train_step(*model, *make_batch(random))
    for name, told in (("with", resets), ("without", np.zeros_like(resets))):
        print(f"accuracy {name} resets: {accuracy(model[0], digits, told, answers):.1%}")


if __name__ == "__main__":
    main()
