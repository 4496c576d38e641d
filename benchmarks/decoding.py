"""The decoders, alignment and edit distance, and how they grow with T.

The second shape has ten times the frames and as many labels, so every cost should grow tenfold.
Run as a script, it times the beam search with and without a language model.
"""

import functools
import tempfile
from pathlib import Path

import arpa_files
import jax
import numpy as np
from ctc_problems import SHAPES, random_problem
from harness import Measure, milliseconds, normal

import jrnn

FUNCTIONS = ("ctc_greedy_decode", "ctc_beam_search", "ctc_align", "edit_distance")
STRETCHES = (1, 10)
BEAM_SHAPE = (32, 400, 1024, 16)  # B, T, V, W
ORDERS = (0, 6)


def job(name: str, stretch: int) -> Measure:
    rows, frames, classes, length = SHAPES["chars"]
    logits, labels = random_problem(rows, stretch * frames, classes, length)
    pairs = {"ctc_align": (logits, labels), "edit_distance": (logits.argmax(axis=-1), labels)}
    arguments = pairs.get(name, [logits])
    options = {"implementation": "scan"} if name == "ctc_align" else {}
    function = functools.partial(getattr(jrnn, name), **options)
    compiled = jax.jit(function).lower(*arguments).compile()
    return lambda: {"ms": milliseconds(lambda: compiled(*arguments))}


def beam_job(order: int) -> Measure:
    """`CTCDecoder` on word pieces, with an n-gram model of this order, or with none if it is 0."""
    rows, frames, classes, width = BEAM_SHAPE
    tokens, scorers = [f"t{number}" for number in range(classes)], []
    if order:
        with tempfile.TemporaryDirectory() as folder:
            path = arpa_files.random_model(tokens[1:], order, 250_000, Path(folder, "model.arpa"))
            scorers = [(jrnn.scorers.NGram.from_arpa(path, tokens), 0.5)]
    # Each row says a piece of the model's own text, so that long n-grams are found.
    said = arpa_files.random_text(classes - 1, rows * frames).reshape(-1, rows, frames // 4)[0]
    path = np.zeros((rows, frames), int)
    path[:, ::4] = said
    logits = normal((rows, frames, classes), 0) + 12 * np.eye(classes, dtype=np.float32)[path]
    decoder = jrnn.CTCDecoder(classes, beam_width=width, scorers=scorers)
    arguments = jax.device_put((decoder, logits))
    compiled = jax.jit(jrnn.CTCDecoder.__call__).lower(*arguments).compile()
    np.testing.assert_array_less(
        0.9, np.mean(compiled(*arguments).labels[:, 0, : frames // 4] == said)
    )
    return lambda: {"ms": milliseconds(lambda: compiled(*arguments))}


if __name__ == "__main__":
    for order in ORDERS:
        print(f"B, T, V, W = {BEAM_SHAPE}, order {order}:", beam_job(order)())
