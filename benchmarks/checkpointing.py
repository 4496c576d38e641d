"""Measures what `checkpoint_every` saves and costs in a backward pass over a long sequence.

python benchmarks/checkpointing.py
"""

import argparse
import functools

import jax
from stopwatch import best_milliseconds, print_row, start_table

import jrnn

# The outputs and their gradient are whole sequences, which no checkpoint can spare.
LOSSES = {
    "final state": lambda state, ys: state.h.sum(),
    "sum of outputs": lambda state, ys: ys.sum(),
    "squared outputs": lambda state, ys: (ys**2).sum(),
}


def compiled_gradient(loss, cell, params, xs, **options):
    gradient = jax.grad(lambda *inputs: loss(*jrnn.run(cell, *inputs, **options)), argnums=(0, 1))
    return jax.jit(gradient).lower(params, xs).compile()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=4, default=(2, 100_000, 32, 32), help="B T D H")
    parser.add_argument("--every", type=int, default=1000)
    parser.add_argument("--implementation", choices=["scan", "pallas"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    *input_shape, hidden_size = options.shape
    cell = jrnn.LSTMCell(hidden_size)
    params = cell.init(jax.random.key(0), input_shape[-1])
    xs = jax.random.normal(jax.random.key(1), input_shape)
    build = functools.partial(compiled_gradient, implementation=options.implementation)

    start_table("loss on", "temporary MB", "with checkpoints", "ms", "with checkpoints")
    for name, loss in LOSSES.items():
        programs = [
            build(loss, cell, params, xs, checkpoint_every=k) for k in (None, options.every)
        ]
        megabytes = [program.memory_analysis().temp_size_in_bytes / 1e6 for program in programs]
        calls = [functools.partial(program, params, xs) for program in programs]
        print_row(name, *megabytes, *best_milliseconds(calls, options.rounds))


if __name__ == "__main__":
    main()
