"""The decoders, alignment and edit distance, and how they grow with T.

The second shape has ten times the frames and as many labels, so every cost should grow tenfold.
"""

import jax
from ctc_problems import SHAPES, random_problem
from harness import Measure, milliseconds

import jrnn

FUNCTIONS = ("ctc_greedy_decode", "ctc_beam_search", "ctc_align", "edit_distance")
STRETCHES = (1, 10)


def job(name: str, stretch: int) -> Measure:
    rows, frames, classes, length = SHAPES["chars"]
    logits, labels = random_problem(rows, stretch * frames, classes, length)
    pairs = {"ctc_align": (logits, labels), "edit_distance": (logits.argmax(axis=-1), labels)}
    arguments = pairs.get(name, [logits])
    compiled = jax.jit(getattr(jrnn, name)).lower(*arguments).compile()
    return lambda: {"ms": milliseconds(lambda: compiled(*arguments))}
