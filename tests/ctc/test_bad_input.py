"""Every CTC function refuses each kind of bad argument by name, before anything is compiled."""

import inspect

import chex
import jax
import numpy as np
import pytest

import jrnn
from jrnn import ShapeError, _checks
from tests.ctc.batches import random_batch

LOGITS, LABELS = np.zeros((2, 4, 3), np.float32), np.ones((2, 2), np.int32)
GOOD = {
    "logits": LOGITS,
    "labels": LABELS,
    "a": LABELS,
    "b": LABELS,
    "logit_paddings": np.zeros((2, 4)),
    "label_paddings": np.zeros((2, 2)),
}
FUNCTIONS = [
    jrnn.ctc_loss,
    jrnn.ctc_align,
    jrnn.ctc_greedy_decode,
    jrnn.ctc_beam_search,
    jrnn.edit_distance,
    jrnn.interop.optax_ctc_loss,
]
LENGTHS = ["logit_lengths", "label_lengths", "a_lengths", "b_lengths"]

BAD_TYPES_AND_SHAPES = [
    ("logits", LOGITS[0, 0], ShapeError),
    ("logits", LOGITS[..., :0], ShapeError),
    ("logits", LOGITS.astype(int), TypeError),
    ("logits", LOGITS.astype(complex), TypeError),
    ("logits", None, TypeError),
    *[(name, LABELS.astype(float), TypeError) for name in ("labels", "a", "b")],
    *[(name, "ab", TypeError) for name in ("labels", "a", "b")],
    *[(name, [[1], [1, 2]], ShapeError) for name in ("labels", "a", "b")],
    *[(name, 1, ShapeError) for name in ("labels", "a", "b")],
    *[(name, value, ShapeError) for name in ("labels", "b") for value in (LABELS[0], LABELS[:1])],
    *[(name, np.ones(shape, int), ShapeError) for name in LENGTHS for shape in ((), 3, (2, 1))],
    *[(name, np.ones(2, dtype), TypeError) for name in LENGTHS for dtype in (float, bool)],
    *[(name, np.zeros(2), ShapeError) for name in ("logit_paddings", "label_paddings")],
    *[("blank_id", value, ValueError) for value in (3, -4)],
    *[
        (name, value, TypeError)
        for name in ("blank_id", "beam_width")
        for value in (1.0, None, True)
    ],
    *[("beam_width", value, ValueError) for value in (0, -1, 2**30)],
    *[(name, "no", TypeError) for name in ("zero_infinity", "time_major")],
    *[("wildcard_id", value, ValueError) for value in (2, -1, 2**31)],
    ("wildcard_id", 3.0, TypeError),
    ("implementation", "cudnn", ValueError),
]
BAD_VALUES = [
    *[(name, [1, value], ValueError) for name in LENGTHS for value in (-1, 5, 2**32 + 1)],
    *[("labels", [[1, 1], [1, value]], ValueError) for value in (-1, 0, 3, 2**32 + 1)],
    ("logit_paddings", np.full((2, 4), 0.5), ValueError),
    ("label_paddings", [[0, 0], [1, 0]], ValueError),
]


def cases(faults):
    """Each fault, with each function that has the argument."""
    return [
        pytest.param(function, name, value, error, id=f"{function.__name__}-{name}-{index}")
        for index, (name, value, error) in enumerate(faults)
        for function in FUNCTIONS
        if name in inspect.signature(function).parameters
    ]


def arguments(function, **changes):
    names = inspect.signature(function).parameters
    return {name: value for name, value in GOOD.items() if name in names} | changes


@pytest.mark.parametrize(
    ("function", "name", "value", "error"), cases(BAD_TYPES_AND_SHAPES + BAD_VALUES)
)
def test_refused_by_name(function, name, value, error):
    bad = arguments(function, **{name: value})
    for call in (lambda: function(**bad), lambda: jax.eval_shape(lambda: function(**bad))):
        with pytest.raises(error, match=rf"^{name}\b") as caught:
            call()
        assert len(str(caught.value)) < 250


@pytest.mark.parametrize(("function", "name", "value", "error"), cases(BAD_TYPES_AND_SHAPES))
def test_refused_when_traced(function, name, value, error):
    bad = arguments(function, **{name: value})
    arrays = {name: value for name, value in bad.items() if isinstance(value, np.ndarray)}
    with pytest.raises(error, match=rf"^{name}\b"):
        jax.eval_shape(lambda arrays: function(**bad | arrays), arrays)


def test_a_bad_label_is_located():
    with pytest.raises(ValueError, match=r"not the blank \(2\), but labels\[1, 0\] is 2"):
        jrnn.ctc_loss(LOGITS, [[0, 1], [2, 1]], blank_id=-1)


def test_a_wide_label_does_not_wrap_into_range_beside_traced_lengths():
    def loss(lengths):
        labels = [[1, 2**32 + 1]] * 2
        return jrnn.ctc_loss(LOGITS, labels, label_lengths=lengths, implementation="scan")

    assert np.isnan(jax.jit(loss)(np.int32([1, 2]))).tolist() == [False, True]


def test_narrow_integer_types_hold_for_many_classes_and_frames():
    def loss(labels, lengths):
        logits = np.zeros((1, 200, 300), np.float32)
        options = {"blank_id": -1, "implementation": "scan"}
        return jrnn.ctc_loss(logits, labels, logit_lengths=lengths, **options)

    losses = jax.jit(loss)(np.uint8([[299 - 256]]), np.int8([1]))
    np.testing.assert_allclose(losses, [np.log(300)], rtol=1e-6)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_either_byte_order_gives_the_same(function):
    values, names = (
        GOOD | random_batch(2, 4, 3, 2)._asdict(),
        inspect.signature(function).parameters,
    )
    given = {name: value for name, value in values.items() if name in names}
    swapped = {name: value.astype(value.dtype.newbyteorder()) for name, value in given.items()}
    chex.assert_trees_all_equal(function(**given), function(**swapped))


def test_a_wide_integer_in_a_pytree_is_refused():
    template = {"count": jax.ShapeDtypeStruct((), np.int32)}
    with pytest.raises(ValueError, match=r"state\['count'\] holds 4294967297.*int32"):
        _checks.tree("state", {"count": np.int64(2**32 + 1)}, template, "the cell", "")


def test_a_gradient_that_cannot_fit_is_refused():
    def loss(logits, labels):
        return jrnn.ctc_loss(logits, labels, implementation="scan")

    row = jax.ShapeDtypeStruct((10**7, 3), np.float32), jax.ShapeDtypeStruct((10**6,), np.int32)
    assert jax.eval_shape(loss, *row).shape == ()
    with pytest.raises(ValueError, match=r"gradient of ctc_loss .* 120000 GB"):
        jax.eval_shape(jax.grad(loss), *row)
