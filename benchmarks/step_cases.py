"""What is measured of other steps than the plain LSTM's and GRU's, of many seeds, and of acting."""

import itertools
from typing import NamedTuple

from cases import DTYPES, SHAPES, Layer, Shape, by, cudnn_rivals


class Training(NamedTuple):
    """The forward pass and all gradients of one of `step_jobs.CELLS`.

    Attributes:
        seeds: The sets of weights. More than one are run under `vmap`, each with its own batch.
        precision: The default precision of matmuls, if it isn't JAX's own.
    """

    shape: Shape
    cell: str
    dtype: str
    seeds: int = 1
    precision: str | None = None

    @property
    def as_one_set(self) -> "Training":
        """As many rows in all, with one set of weights."""
        shape = self.shape._replace(batch=self.seeds * self.shape.batch)
        return self._replace(shape=shape, seeds=1)

    def __str__(self) -> str:
        return _name(self)


class Acting(NamedTuple):
    """Forward calls of a GRU inside `lax.scan`, each from the state that the last one left."""

    shape: Shape
    seeds: int
    calls: int
    dtype: str = "float32"
    cell: str = "GRU"
    precision: str | None = None

    def __str__(self) -> str:
        return _name(self)


Case = Training | Acting


def _name(case: Case) -> str:
    sets = f"{case.seeds} sets" if case.seeds > 1 else None
    return " ".join(filter(None, [case.cell, case.dtype, by(case.shape), sets, case.precision]))


# For each variant: its shape, and the cell and the variant of cuDNN's nearest layer.
_VARIANTS = {
    "LSTM with layer norm": (SHAPES["h256"], "LSTM", ""),
    "projected LSTM": (Shape(32, 256, 512, 1024), "LSTM", "projected"),
    "GRU, reset before": (SHAPES["h256"], "GRU", ""),
    "LMU": (Shape(100, 784, 1, 212), "LSTM", ""),
}
VARIANTS = [
    Training(shape, cell, dtype) for cell, (shape, *_) in _VARIANTS.items() for dtype in DTYPES
]
OTHER_VARIANTS = [
    Training(*case)
    for case in itertools.product(
        [Shape(8, 300, 80, 128), Shape(128, 100, 768, 768)], _VARIANTS, DTYPES
    )
]
VARIANTS_BY_SUITE = {"variant": VARIANTS, "variant-other": OTHER_VARIANTS}
EXACT = Training(SHAPES["h256"], "LSTM", "float32", precision="highest")

SEEDS = [
    Training(Shape(batch, 128, hidden, hidden), "GRU", dtype, seeds)
    for seeds, batch, hidden, dtype in [
        (2, 8, 128, "float32"),
        (16, 16, 128, "float32"),
        (16, 16, 128, "bfloat16"),
        (64, 8, 64, "float32"),
        (1024, 8, 32, "float32"),
        (1024, 8, 128, "float32"),
    ]
]

ACTING = [
    Acting(Shape(batch, steps, hidden, hidden), seeds, calls=32)
    for steps, batch, hidden, seeds in [
        (1, 1, 32, 1),
        (1, 1024, 64, 1),
        (1, 32, 256, 1),
        (1, 1, 1024, 1),
        (1, 16, 2048, 1),
        (1, 8, 64, 512),
        (2, 1024, 512, 1),
        (2, 4, 256, 32),
        (4, 128, 512, 1),
        (4, 16, 2048, 1),
        (8, 1, 1024, 1),
        (8, 4, 128, 64),
    ]
]

SLSTM = [Training(Shape(8, 256, 1024, 1024), "sLSTM", dtype) for dtype in DTYPES]


def nearest_in_cudnn(case: Training) -> Layer:
    _, cell, variant = _VARIANTS[case.cell]
    return Layer(case.shape, cell, case.dtype, variant)


def rivals(case: Case) -> list[Layer]:
    """The layers of cuDNN that a case is held against."""
    return cudnn_rivals(nearest_in_cudnn(case)) if case.cell in _VARIANTS else []


def without_norm(case: Training) -> Training | None:
    return case._replace(cell="LSTM") if case.cell == "LSTM with layer norm" else None


def _and_without_norm(variants: list[Training]) -> list[Training]:
    return [*variants, *filter(None, map(without_norm, variants))]


# The first word of some jobs' names, their cases, and the implementations that run each case.
SUITES = [
    ("variant", _and_without_norm(VARIANTS), ["pallas"]),
    ("variant", [EXACT], ["pallas", "scan"]),
    ("variant-other", _and_without_norm(OTHER_VARIANTS), ["pallas"]),
    ("seeds", [*SEEDS, *(case.as_one_set for case in SEEDS)], ["pallas"]),
    ("acting", ACTING, ["pallas", "scan"]),
    ("slstm", SLSTM, ["pallas", "scan"]),
]
