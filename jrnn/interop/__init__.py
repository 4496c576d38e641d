"""Weights and calls from other libraries. None of those is imported until it is needed."""

from jrnn.interop._equinox import from_equinox
from jrnn.interop._flax import from_flax
from jrnn.interop._keras import from_keras
from jrnn.interop._onnx import from_onnx, onnx_nodes
from jrnn.interop._optax import optax_ctc_loss
from jrnn.interop._tf_block import from_tf_block
from jrnn.interop._torch import from_torch, to_torch

__all__ = [
    "from_equinox",
    "from_flax",
    "from_keras",
    "from_onnx",
    "from_tf_block",
    "from_torch",
    "onnx_nodes",
    "optax_ctc_loss",
    "to_torch",
]
