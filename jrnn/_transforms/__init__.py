"""Makes a pair of opaque kernels behave under every JAX transform, on any number of devices."""

from jrnn._transforms._op import KernelOp
from jrnn._transforms._primitives import apply_kernel

__all__ = ["KernelOp", "apply_kernel"]
