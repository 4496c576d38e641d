"""Times the scan engine against Flax's cells and PyTorch's layers on the CPU, in float32.

python benchmarks/cpu_recurrence.py
"""

import argparse
import functools

import flax.linen as nn
import jax
import numpy as np
import torch
from stopwatch import best_milliseconds, print_row, start_table

import jrnn

SHAPES = [  # B, T, D, H
    (32, 200, 32, 32),
    (32, 200, 128, 128),
    (1, 500, 128, 256),
    (256, 50, 128, 256),
    (8, 100, 512, 1024),
]
CELLS = {
    "LSTM": (jrnn.LSTMCell, nn.OptimizedLSTMCell, torch.nn.LSTM),
    "GRU": (jrnn.GRUCell, nn.GRUCell, torch.nn.GRU),
}
PASSES = ("forward", "training")  # training: the gradients of the weights and of the inputs


def jax_calls(outputs, params, xs):
    """One call for each of PASSES."""
    gradients = jax.grad(lambda params, xs: (outputs(params, xs) ** 2).sum(), argnums=(0, 1))
    return [functools.partial(jax.jit(function), params, xs) for function in (outputs, gradients)]


def torch_calls(layer, xs):
    """One call for each of PASSES."""
    xs = torch.tensor(np.asarray(xs), requires_grad=True)

    @torch.no_grad()
    def forward():
        layer(xs)

    def training():
        torch.autograd.grad((layer(xs)[0] ** 2).sum(), [*layer.parameters(), xs])

    return forward, training


def sides(kind, shape):
    """The calls of jrnn, Flax and PyTorch."""
    *_, input_size, hidden_size = shape
    jrnn_cell, flax_cell, torch_layer = CELLS[kind]
    cell, rnn = jrnn_cell(hidden_size), nn.RNN(flax_cell(hidden_size))
    key, xs = jax.random.key(0), jax.random.normal(jax.random.key(1), shape[:3])
    return (
        jax_calls(lambda params, xs: jrnn.run(cell, params, xs)[1], cell.init(key, input_size), xs),
        jax_calls(rnn.apply, rnn.init(key, xs), xs),
        torch_calls(torch_layer(input_size, hidden_size, batch_first=True), xs),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=4, help="B T D H, in place of the usual shapes")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads")
    times = ("jrnn, ms", "Flax, ms", "PyTorch, ms")
    start_table("cell", "B, T, D, H", "pass", *times, "speed against Flax", "against PyTorch")
    for kind in CELLS:
        for shape in [options.shape] if options.shape else SHAPES:
            for name, *in_jax, in_torch in zip(PASSES, *sides(kind, shape), strict=True):
                ours, *theirs = best_milliseconds(in_jax, options.rounds)
                # Apart from the others, as its threads go on spinning after a call.
                theirs += best_milliseconds([in_torch], options.rounds)
                speeds = (time / ours for time in theirs)
                print_row(kind, ", ".join(map(str, shape)), name, ours, *theirs, *speeds)


if __name__ == "__main__":
    main()
