"""The sizes of one pass over time, and how wide the kernels' arrays are."""

import dataclasses

import numpy as np

from pallas_kernels.target import Target

_ALIGN_FROM = 128


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned_size(size: int, dtype: np.dtype) -> int:
    """The length to pad a matrix's rows to. Long ones multiply far faster in whole 16 bytes."""
    return size if size < _ALIGN_FROM else size + -size % (16 // dtype.itemsize)


def slice_width(hidden: int, dtype: np.dtype) -> int:
    """The columns that a gate or a part of the state takes in the kernels' arrays."""
    return aligned_size(hidden + hidden % 2, dtype)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A forward or a backward pass, and the GPU that it is to run on.

    Attributes:
        dtype: The type of the recurrent matmul's operands.
        input_words: What a step reads from global memory for each pair of units in each row.
    """

    batch: int
    directions: int
    hidden: int
    gates: int
    dtype: np.dtype
    backward: bool
    input_words: int
    target: Target

    @property
    def pair_words(self) -> int:
        """The 32-bit words that two elements of `dtype` take."""
        return self.dtype.itemsize // 2

    @property
    def width(self) -> int:
        return slice_width(self.hidden, self.dtype)
