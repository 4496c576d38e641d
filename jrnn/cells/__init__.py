"""The cells: parameters and equations, and nothing about time or devices."""

from jrnn.cells._all_states import AllStates
from jrnn.cells._cell import Cell
from jrnn.cells._elman import ElmanCell
from jrnn.cells._gated import GatedCell
from jrnn.cells._gru import GRUCell
from jrnn.cells._lmu import LMUCell, LMUState
from jrnn.cells._lstm import LSTMCell, LSTMState
from jrnn.cells._min_gru import MinGRUCell
from jrnn.cells._slstm import SLSTMCell, SLSTMState

__all__ = [
    "AllStates",
    "Cell",
    "ElmanCell",
    "GRUCell",
    "GatedCell",
    "LMUCell",
    "LMUState",
    "LSTMCell",
    "LSTMState",
    "MinGRUCell",
    "SLSTMCell",
    "SLSTMState",
]
