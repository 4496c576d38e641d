"""Forced alignment: Viterbi's recursion, with checkpoints in place of a table of back-pointers."""

from pallas_kernels.ctc.alignment.passes import best_path
from pallas_kernels.ctc.alignment.tiling import Tiling, unsupported_reason

__all__ = ["Tiling", "best_path", "unsupported_reason"]
