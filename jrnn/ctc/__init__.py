"""Connectionist temporal classification: the loss, decoders, alignment and edit distance."""

from jrnn.ctc._align import CTCAlignment, ctc_align
from jrnn.ctc._beam_search import ctc_beam_search
from jrnn.ctc._decoding import CTCDecoding
from jrnn.ctc._edit_distance import edit_distance
from jrnn.ctc._greedy import ctc_greedy_decode
from jrnn.ctc._loss import ctc_loss

__all__ = [
    "CTCAlignment",
    "CTCDecoding",
    "ctc_align",
    "ctc_beam_search",
    "ctc_greedy_decode",
    "ctc_loss",
    "edit_distance",
]
