"""What is measured on the GPU. A case prints as the end of its jobs' names."""

import itertools
from random import Random
from typing import NamedTuple


def by(sizes: tuple[int, ...]) -> str:
    """Sizes as they stand in a job's name."""
    return "x".join(map(str, sizes))


class Shape(NamedTuple):
    batch: int
    steps: int
    inputs: int
    hidden: int


class Layer(NamedTuple):
    """One recurrent layer or a stack of them, plain or in a variant such as the `VARIANTS`."""

    shape: Shape
    cell: str
    dtype: str
    variant: str = ""
    depth: int = 1
    bidirectional: bool = False

    @property
    def kind(self) -> str:
        return f"Bi{self.cell}" if self.bidirectional else self.cell

    @property
    def plain(self) -> "Layer":
        return self._replace(variant="")

    def __str__(self) -> str:
        kind = f"{self.depth}x{self.kind}" if self.depth > 1 else self.kind
        return f"{kind} {self.dtype} {by(self.shape)} {self.variant}".rstrip()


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
DTYPES = ("float32", "bfloat16")
KINDS = list(itertools.product(("LSTM", "GRU"), DTYPES))
MAIN = [Layer(shape, *kind) for shape in SHAPES.values() for kind in KINDS]


def draw(seed: int, count: int = 60) -> list[Layer]:
    """Layers of each kind in turn, whose sizes have uniform logarithms. No array passes 1 GB.

    In half of them D and H are rounded up to multiples of 64, at which cuDNN is at its best.
    """
    random, layers = Random(seed), []
    while len(layers) < count:
        bounds = (4, 2048), (16, 512), (16, 1024), (32, 2048)
        shape = Shape(*(round(low * (high / low) ** random.random()) for low, high in bounds))
        if len(layers) // len(KINDS) % 2:
            shape = Shape(*shape[:2], *(size + -size % 64 for size in shape[2:]))
        if shape.batch * shape.steps * max(shape.inputs, 4 * shape.hidden) <= 2**28:
            layers.append(Layer(shape, *KINDS[len(layers) % len(KINDS)]))
    return layers


# The planner mustn't be fitted to these. After tuning to a draw, take a new seed.
DRAWN = draw(seed=2)
LARGE_SHAPES = [
    Shape(80, 70, 1150, 1150),
    Shape(64, 200, 1536, 1536),
    Shape(32, 128, 2048, 2048),
    Shape(512, 128, 512, 512),
    Shape(256, 100, 1024, 1024),
    Shape(4096, 64, 128, 128),
    Shape(700, 50, 200, 768),
]
LARGE = [Layer(shape, *kind) for shape in LARGE_SHAPES for kind in KINDS]
ON_SCAN = [Layer(shape, "LSTM", "float32") for shape in (SHAPES["h256"], LARGE_SHAPES[1])]

MODELS = [
    Layer(shape, cell, dtype, depth=depth, bidirectional=bidirectional)
    for depth, bidirectional, cell, shape in [
        (3, True, "LSTM", Shape(32, 400, 80, 512)),
        (2, False, "LSTM", Shape(20, 35, 650, 650)),
        (2, True, "LSTM", Shape(64, 64, 512, 256)),
        (5, True, "GRU", Shape(16, 300, 1312, 800)),
        (1, False, "LSTM", Shape(256, 365, 32, 256)),
        (3, False, "LSTM", Shape(64, 192, 24, 40)),
    ]
    for dtype in DTYPES
]
PADDED = [model._replace(variant="quarter lengths") for model in MODELS[: len(DTYPES)]]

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

# By the first word of their jobs' names.
SUITES = {
    "standard": MAIN,
    "drawn": DRAWN,
    "large": LARGE,
    "models": MODELS,
    "padding": PADDED,
    "varied": VARIED,
}
_SUITE_OF = {layer: suite for suite, layers in SUITES.items() for layer in layers}


def job_name(layer: Layer, suite: str | None = None) -> str:
    """That of the layer's job in this suite, which by default is its own of the `SUITES`."""
    return f"{suite or _SUITE_OF[layer]} {layer}"


def training_flops(layer: Layer) -> int:
    """The multiplications and additions in one layer's products: those of the input and of h, and
    for each the two of its backward pass."""
    (batch, steps, inputs, hidden), gates = layer.shape, {"LSTM": 4, "GRU": 3}[layer.cell]
    return 3 * 2 * batch * steps * (inputs + hidden) * gates * hidden


def cudnn_rivals(layer: Layer) -> list[Layer]:
    """bfloat16 is held against the faster of cuDNN's two 16-bit types."""
    dtypes = ["float32"] if layer.dtype == "float32" else ["float16", "bfloat16"]
    return [layer._replace(dtype=dtype) for dtype in dtypes]
