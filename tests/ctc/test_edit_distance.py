"""Edit distance, against the textbook table."""

import jax
import jax.numpy as jnp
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


@seeded
@given(rows_of(9), rows_of(6))
def test_without_lengths_a_decoders_padding_does_not_count(first, second):
    a, b = ([*row[:length], *[-1] * (len(row) - length)] for row, length in (first, second))
    expected = levenshtein(*(np.trim_zeros(np.array(row) + 1, "b") for row in (a, b)))
    assert jrnn.edit_distance(a, b) == expected
    assert jax.jit(jrnn.edit_distance)(np.int8(a), np.int32(b)) == expected


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (list(b"kitten"), list(b"sitting"), 3),
        ([], [1, 2], 2),
        ([], [], 0),
        ([3, 1, -1, -1], [3, 2, 1, -1, -1, -1], 1),
        (np.uint8([1, 255]), [1], 1),
        ([1, 2**32 - 1], [1], 1),
        ([2**32 + 1], [1], 1),
        (np.uint8([255]), np.int8([-1, 0]), 2),
        (np.uint64([2**64 - 1]), np.int64([-1, 0]), 2),
        (np.uint64([2**63 - 1]), np.array([2**63 - 1], ">i8"), 0),
    ],
)
def test_one_pair(a, b, expected):
    assert jrnn.edit_distance(a, b) == expected


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (np.int64([2**32 + 1, 7]), np.int32([1, 7])),
        (np.uint32([2**32 - 1, 7]), np.int32([-1, 7])),
        (np.int64([-1, 7]), np.uint32([2**32 - 1, 7])),
    ],
)
def test_entries_that_share_their_low_bits_differ_beside_a_jax_array(wide, narrow):
    assert jrnn.edit_distance(wide, jnp.asarray(narrow)) == 1
    assert jax.jit(lambda narrow: jrnn.edit_distance(narrow, wide))(narrow) == 1


def test_long_rows():
    a, b = np.random.default_rng(0).integers(0, 4, (2, 300))
    assert jax.jit(jrnn.edit_distance)(a, b[:270]) == levenshtein(a, b[:270])
