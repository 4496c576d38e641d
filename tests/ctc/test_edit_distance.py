"""Edit distance, against the textbook table."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jrnn
from tests.ctc.batches import seeded
from tests.ctc.oracles import levenshtein


def rows_of(width):
    return st.tuples(
        st.lists(st.integers(-1, 2), min_size=width, max_size=width), st.integers(0, width)
    )


@seeded
@given(st.lists(st.tuples(rows_of(9), rows_of(6)), min_size=4, max_size=4))
def test_equals_the_table_either_way_round(pairs):
    (a, a_lengths), (b, b_lengths) = (zip(*side, strict=True) for side in zip(*pairs, strict=True))
    expected = [levenshtein(x[:m], y[:n]) for (x, m), (y, n) in pairs]
    distances = jrnn.edit_distance(a, b, a_lengths=a_lengths, b_lengths=b_lengths)
    assert distances.dtype == np.int32
    assert distances.tolist() == expected
    assert jrnn.edit_distance(b, a, a_lengths=b_lengths, b_lengths=a_lengths).tolist() == expected


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (list(b"kitten"), list(b"sitting"), 3),
        ([], [1, 2], 2),
        ([], [], 0),
        ([2**32 + 1], [1], 1),
        (np.uint8([255]), np.int8([-1]), 1),
    ],
)
def test_one_pair(a, b, expected):
    assert jrnn.edit_distance(a, b) == expected


def test_long_rows():
    a, b = np.random.default_rng(0).integers(0, 4, (2, 300))
    assert jax.jit(jrnn.edit_distance)(a, b[:270]) == levenshtein(a, b[:270])
