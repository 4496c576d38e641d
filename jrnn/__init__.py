"""Recurrent layers, CTC and transducers for JAX, on `lax.scan` or on fused GPU kernels."""

import importlib as _importlib
import typing as _typing

from jrnn import scorers as scorers
from jrnn._dispatch import explain
from jrnn._errors import FallbackWarning, ShapeError, UnsupportedError
from jrnn._platform import assume_gpu
from jrnn.cells import (
    AllStates,
    Cell,
    ElmanCell,
    GatedCell,
    GRUCell,
    LMUCell,
    LMUState,
    LSTMCell,
    LSTMState,
    MinGRUCell,
    SLSTMCell,
    SLSTMState,
)
from jrnn.ctc import (
    CTCAlignment,
    CTCDecoding,
    ctc_align,
    ctc_label_scores,
    ctc_loss,
    edit_distance,
)
from jrnn.decoding import CTCDecoder, Hypotheses, ctc_beam_search, ctc_greedy_decode
from jrnn.loops import fuse, scan
from jrnn.recurrence import Bidirectional, Stack, run
from jrnn.transducer import RNNTDecoder, rnnt_joint_loss, rnnt_loss

__all__ = [
    "AllStates",
    "Bidirectional",
    "CTCAlignment",
    "CTCDecoder",
    "CTCDecoding",
    "Cell",
    "ElmanCell",
    "FallbackWarning",
    "GRUCell",
    "GatedCell",
    "Hypotheses",
    "LMUCell",
    "LMUState",
    "LSTMCell",
    "LSTMState",
    "MinGRUCell",
    "RNNTDecoder",
    "SLSTMCell",
    "SLSTMState",
    "ShapeError",
    "Stack",
    "UnsupportedError",
    "assume_gpu",
    "ctc_align",
    "ctc_beam_search",
    "ctc_greedy_decode",
    "ctc_label_scores",
    "ctc_loss",
    "edit_distance",
    "explain",
    "fuse",
    "rnnt_joint_loss",
    "rnnt_loss",
    "run",
    "scan",
]


def __getattr__(name: str) -> _typing.Any:
    """Imports these modules on first use, since NNX is slow to import."""
    if name in ("interop", "linen", "nnx"):
        return _importlib.import_module(f"jrnn.{name}")
    raise AttributeError(f"module 'jrnn' has no attribute {name!r}")
