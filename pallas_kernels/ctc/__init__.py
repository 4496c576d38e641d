"""The CTC loss and its gradient, in three launches: `softmax`, `lattice` and `gradient`.

Forced alignment is in `alignment`.
"""

from pallas_kernels.ctc.gradient import Residuals
from pallas_kernels.ctc.passes import backward, forward, loss
from pallas_kernels.ctc.problem import Problem
from pallas_kernels.ctc.tiling import Tiling, unsupported_reason
from pallas_kernels.ctc.tolls import VAST

__all__ = [
    "VAST",
    "Problem",
    "Residuals",
    "Tiling",
    "backward",
    "forward",
    "loss",
    "unsupported_reason",
]
