"""The transducer loss and its gradient, in four launches.

    logits ── measure_edges ──▶ edges ── sum_paths ──▶ loss
    d_logits ◀─ write_gradient ── d_edges ◀─ backtrace ── d_loss

The two stages are separate, so that edges can also be made from one tile of logits at a time.
"""

from pallas_kernels.transducer.edges import measure_edges, write_gradient
from pallas_kernels.transducer.lattice import backtrace, sum_paths
from pallas_kernels.transducer.problem import Edges, Nodes, Sizes, unsupported_reason

__all__ = [
    "Edges",
    "Nodes",
    "Sizes",
    "backtrace",
    "measure_edges",
    "sum_paths",
    "unsupported_reason",
    "write_gradient",
]
