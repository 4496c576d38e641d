"""Integer hashing that gives the same bits in NumPy and in JAX."""

from typing import Any

import numpy as np


def mix(bits: Any) -> Any:
    """A one-to-one scramble of uint32 values: the last step of MurmurHash3."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
