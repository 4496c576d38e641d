"""Times the CTC loss and its gradient against optax's on the CPU.

python benchmarks/cpu_ctc.py
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ctc_problems import SHAPES, random_problem
from stopwatch import best_milliseconds, print_row, start_table

import jrnn


def optax_loss(logits, labels):
    return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape))


def with_gradient(loss):
    return jax.jit(jax.value_and_grad(lambda logits, labels: loss(logits, labels).sum()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    start_table("shape", "B, T, V, N", "jrnn, ms", "optax, ms", "speed-up")
    for name in options.shapes:
        problem = random_problem(*SHAPES[name])
        calls = [functools.partial(with_gradient(f), *problem) for f in (jrnn.ctc_loss, optax_loss)]
        np.testing.assert_allclose(*(call()[0] for call in calls), rtol=1e-4)
        ours, theirs = best_milliseconds(calls, options.rounds)
        print_row(name, str(SHAPES[name])[1:-1], ours, theirs, theirs / ours)


if __name__ == "__main__":
    main()
