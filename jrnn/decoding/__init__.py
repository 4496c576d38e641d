"""From logits to labels: greedy and beam search, all at once or in chunks."""

from jrnn.decoding._decoder import CTCDecoder
from jrnn.decoding._functions import ctc_beam_search, ctc_greedy_decode
from jrnn.decoding._hypotheses import Hypotheses

__all__ = ["CTCDecoder", "Hypotheses", "ctc_beam_search", "ctc_greedy_decode"]
