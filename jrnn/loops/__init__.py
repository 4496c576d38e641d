"""Any `lax.scan`, on the kernels."""

from jrnn.loops._fuse import fuse
from jrnn.loops._scan import scan

__all__ = ["fuse", "scan"]
