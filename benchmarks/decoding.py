"""Times the decoders, alignment and edit distance, and shows how they grow with T.

python benchmarks/decoding.py

The second shape has ten times the frames and as many labels, so every cost should grow tenfold.
"""

import argparse
import functools

import jax
from ctc_problems import SHAPES, random_problem
from stopwatch import best_milliseconds, print_row, start_table

import jrnn


def calls_on(logits, labels):
    calls = {
        "ctc_greedy_decode": (jrnn.ctc_greedy_decode, logits),
        "ctc_beam_search, width 16": (jrnn.ctc_beam_search, logits),
        "ctc_align": (jrnn.ctc_align, logits, labels),
        "edit_distance, T by N": (jrnn.edit_distance, logits.argmax(axis=-1), labels),
    }
    return {name: functools.partial(jax.jit(f), *arrays) for name, (f, *arrays) in calls.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, default="chars")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows, frames, classes, length = SHAPES[options.shape]
    short, long = (calls_on(*random_problem(rows, n * frames, classes, length)) for n in (1, 10))

    print(f"B, V, N = {rows}, {classes}, {length}; ", end="")
    start_table("function", f"T = {frames}, ms", f"T = {10 * frames}, ms", "growth")
    for name in short:
        times = best_milliseconds([short[name], long[name]], options.rounds)
        print_row(name, *times, times[1] / times[0])


if __name__ == "__main__":
    main()
