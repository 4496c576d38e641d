"""Cells run over time: `run`, and the layers made of other layers."""

from jrnn.recurrence._bidirectional import Bidirectional
from jrnn.recurrence._run import run
from jrnn.recurrence._stack import Stack

__all__ = ["Bidirectional", "Stack", "run"]
