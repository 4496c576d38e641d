"""The judge of the other tests sees a small fault in a large array."""

import numpy as np
import pytest

from tests.recurrence.helpers import normal
from tests.support import assert_close, relative_error, tolerance


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_one_lost_step_of_one_row_fails(dtype):
    expected = normal(128, 512, 8)
    actual = expected.astype(dtype)
    assert_close(actual, expected, tolerance(dtype))
    actual[3, 100] = 0
    assert relative_error(actual, expected) < tolerance(dtype)
    with pytest.raises(AssertionError, match="in one vector"):
        assert_close(actual, expected, tolerance(dtype))


def test_float16_is_held_to_more_than_bfloat16_s_precision():
    expected = normal(64, 8)
    with pytest.raises(AssertionError):
        assert_close(expected * np.float32(1 + 2**-7), expected, tolerance("float16"))
