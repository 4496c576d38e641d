"""The transducer (RNN-T): its loss, from logits or from the joiner's inputs, and its decoder."""

from jrnn.transducer._decoder import RNNTDecoder
from jrnn.transducer._loss import rnnt_joint_loss, rnnt_loss

__all__ = ["RNNTDecoder", "rnnt_joint_loss", "rnnt_loss"]
