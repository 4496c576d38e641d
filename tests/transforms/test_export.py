"""`jax.export` with symbolic shapes: one program for every size, or an error that says why not."""

import functools

import jax
import numpy as np
import pytest

import jrnn
from tests.recurrence.helpers import normal, random_params
from tests.support import assert_close, tolerance

CELL = jrnn.GRUCell(4)
PARAMS, XS = random_params(CELL, 3), normal(2, 5, 3)
LABELS = np.array([[1, 2], [2, 2]], np.int32)

run = functools.partial(jrnn.run, CELL, PARAMS)


def call_exported(function, shapes, *arguments):
    types = jax.export.symbolic_args_specs(arguments, shapes)
    return jax.export.export(jax.jit(function))(*types).call(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shapes", "arguments"),
    [
        (run, ("b, t, _",), [XS]),
        (jax.grad(lambda *both: jrnn.ctc_loss(*both).sum()), ("b, t, _", "b, _"), [XS, LABELS]),
        (jrnn.ctc_loss, ("...", "_, n"), [XS, LABELS]),
        (jax.vmap(run), ("b, ...",), [XS]),
    ],
    ids=["run", "frames", "labels", "vmap"],
)
def test_a_symbolic_shape_falls_back_with_the_reason(kernels, function, shapes, arguments):
    with pytest.warns(jrnn.FallbackWarning, match="the shape is symbolic"):
        result = call_exported(function, shapes, *arguments)
    assert_close(result, function(*arguments), tolerance("float32"))


@pytest.mark.parametrize(
    ("function", "shapes", "arguments"),
    [
        (jrnn.ctc_greedy_decode, ("b, t, _",), [XS]),
        (
            functools.partial(jrnn.ctc_align, implementation="scan"),
            ("b, t, _", "b, n"),
            [XS, LABELS],
        ),
        (jrnn.edit_distance, ("b, m", "b, n"), [LABELS, LABELS[:, :1]]),
        (functools.partial(run, checkpoint_every=2, implementation="scan"), ("b, ...",), [XS]),
    ],
    ids=["greedy", "align", "edit_distance", "checkpoints"],
)
def test_one_export_serves_every_size(function, shapes, arguments):
    result = call_exported(function, shapes, *arguments)
    assert_close(result, function(*arguments), tolerance("float32"))


@pytest.mark.parametrize(
    "function",
    [jrnn.ctc_beam_search, functools.partial(run, checkpoint_every=2, implementation="scan")],
    ids=["beam_search", "checkpoints"],
)
def test_what_needs_a_fixed_length_says_so(function):
    with pytest.raises(jrnn.ShapeError, match="needs a fixed T"):
        call_exported(function, ("_, t, _",), XS)
