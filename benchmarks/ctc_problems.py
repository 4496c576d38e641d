"""The shapes on which CTC is timed."""

import jax
import numpy as np

SHAPES = {  # B, T, V, N
    "single": (1, 500, 10, 256),
    "chars": (32, 800, 32, 200),
    "ocr": (256, 64, 100, 20),
    "bpe": (32, 400, 5000, 80),
    "long": (8, 4000, 32, 1000),
}


def random_problem(rows, frames, classes, length):
    """Float32 logits and labels, on the default device."""
    random = np.random.default_rng(0)
    logits = random.standard_normal((rows, frames, classes), np.float32)
    return jax.device_put((logits, random.integers(1, classes, (rows, length), np.int32)))
