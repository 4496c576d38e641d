"""Times the scan engine against Flax's cells on the CPU.

python benchmarks/cpu_recurrence.py
"""

import argparse
import functools

import flax.linen as nn
import jax
from stopwatch import best_milliseconds, print_row, start_table

import jrnn

CELLS = {"LSTM": (jrnn.LSTMCell, nn.OptimizedLSTMCell), "GRU": (jrnn.GRUCell, nn.GRUCell)}


def with_gradients(outputs):
    """The gradients of a loss on the outputs, for the weights and the inputs."""
    return jax.grad(lambda params, xs: (outputs(params, xs) ** 2).sum(), argnums=(0, 1))


def compare(cell, flax_cell, xs, rounds):
    """Yields the name of a pass, jrnn's time and Flax's."""
    key, rnn = jax.random.key(0), nn.RNN(flax_cell)
    sides = [
        (lambda params, xs: jrnn.run(cell, params, xs)[1], cell.init(key, xs.shape[-1])),
        (rnn.apply, rnn.init(key, xs)),
    ]
    for name, transform in [("forward", lambda f: f), ("forward + backward", with_gradients)]:
        calls = [functools.partial(jax.jit(transform(f)), params, xs) for f, params in sides]
        yield name, *best_milliseconds(calls, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=4, default=(32, 200, 128, 128), help="B T D H")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    *input_shape, hidden_size = options.shape
    xs = jax.random.normal(jax.random.key(1), input_shape)

    start_table("cell", "pass", "jrnn, ms", "Flax, ms", "speed-up")
    for kind, makers in CELLS.items():
        cell, flax_cell = (make(hidden_size) for make in makers)
        for name, ours, theirs in compare(cell, flax_cell, xs, options.rounds):
            print_row(kind, name, ours, theirs, theirs / ours)


if __name__ == "__main__":
    main()
