"""What is measured on the GPU. A case is a tuple that names who runs what."""

import itertools
from typing import NamedTuple


class Shape(NamedTuple):
    batch: int
    steps: int
    inputs: int
    hidden: int


class Layer(NamedTuple):
    """One recurrent layer, plain or in one of the `VARIANTS`."""

    shape: Shape
    cell: str
    dtype: str
    variant: str = ""


SHAPES = {
    "wide": Shape(12928, 5, 32, 32),
    "narrow": Shape(32, 700, 3, 1),
    "rows": Shape(100, 28, 28, 128),
    "h64": Shape(32, 512, 64, 64),
    "h128": Shape(32, 512, 128, 128),
    "h256": Shape(32, 512, 256, 256),
    "h512": Shape(32, 512, 512, 512),
    "h1024": Shape(32, 512, 1024, 1024),
    "b256": Shape(256, 256, 256, 256),
}
KINDS = list(itertools.product(("LSTM", "GRU"), ("float32", "bfloat16")))
MAIN = [Layer(shape, *kind) for shape in SHAPES.values() for kind in KINDS]


def _grid(hiddens: tuple[int, ...], batches: tuple[int, ...], steps: int) -> list[Layer]:
    """Every pair of sizes gets an LSTM in one type and a GRU in the other."""
    return [
        Layer(Shape(batch, steps, hidden, hidden), *KINDS[kind])
        for (i, hidden), (j, batch) in itertools.product(enumerate(hiddens), enumerate(batches))
        for kind in ((0, 3) if (i + j) % 2 == 0 else (1, 2))
    ]


BETWEEN = _grid((96, 200, 320, 650, 768), (1, 7, 64, 500), steps=128)
LARGE_SHAPES = [
    Shape(80, 70, 1150, 1150),
    Shape(64, 200, 1536, 1536),
    Shape(32, 128, 2048, 2048),
    Shape(512, 128, 512, 512),
    Shape(256, 100, 1024, 1024),
    Shape(4096, 64, 128, 128),
]
LARGE = [Layer(shape, *kind) for shape in LARGE_SHAPES for kind in KINDS[:2]]
ON_SCAN = [Layer(shape, "LSTM", "float32") for shape in (SHAPES["h256"], LARGE_SHAPES[1])]

# The main cases and the CTC loss are also run with the instructions and limits of these.
OTHER_GPUS = ("A100", "L4")

VARIANTS = ("lengths", "mask", "resets", "user's cell", "both directions")
VARIED = [
    Layer(SHAPES[name], "LSTM", dtype, variant)
    for name, dtype, variants in [
        ("wide", "bfloat16", VARIANTS[:-1]),
        ("h64", "float32", VARIANTS),
        ("h128", "bfloat16", VARIANTS[-1:]),
        ("h256", "float32", VARIANTS[-1:]),
        ("h256", "bfloat16", VARIANTS),
        ("h1024", "bfloat16", VARIANTS[:-1]),
    ]
    for variant in variants
]

# No other case has these shapes, so nothing of them is cached.
FIRST_CALLS = [
    Layer(Shape(batch, steps, hidden, hidden), "LSTM", "bfloat16")
    for batch, steps, hidden in [(32, 500, 128), (32, 5000, 128), (320, 500, 128), (32, 500, 1024)]
]


def cudnn_rivals(layer: Layer) -> list[Layer]:
    """bfloat16 is held against the faster of cuDNN's two 16-bit types."""
    dtypes = ["float32"] if layer.dtype == "float32" else ["float16", "bfloat16"]
    return [layer._replace(dtype=dtype) for dtype in dtypes]
