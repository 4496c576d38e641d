"""Connectionist temporal classification: the loss, alignment and edit distance."""

from jrnn.ctc._align import CTCAlignment, ctc_align
from jrnn.ctc._decoding import CTCDecoding
from jrnn.ctc._edit_distance import edit_distance
from jrnn.ctc._label_scores import ctc_label_scores
from jrnn.ctc._loss import ctc_loss

__all__ = [
    "CTCAlignment",
    "CTCDecoding",
    "ctc_align",
    "ctc_label_scores",
    "ctc_loss",
    "edit_distance",
]
