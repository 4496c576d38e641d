"""TensorFlow's `LSTMBlockCell`: one kernel for `[x, h]`, with gates in the order i, g, f, o.

The op's documentation writes the split as `[i, f, ci, o]`, but the op computes `[i, ci, f, o]`,
as `tf.compat.v1.nn.rnn_cell.LSTMCell` does, and trained weights are laid out that way.
"""

from jax.typing import ArrayLike

from jrnn import _checks
from jrnn._errors import ShapeError
from jrnn.cells import LSTMCell
from jrnn.cells._gated import Weights
from jrnn.interop._weights import cell_params, peepholes, read, read_shaped


def from_tf_block(
    w: ArrayLike,
    b: ArrayLike,
    wci: ArrayLike | None = None,
    wcf: ArrayLike | None = None,
    wco: ArrayLike | None = None,
    *,
    forget_bias: float = 1.0,
    cell_clip: float | None = None,
    use_peephole: bool = False,
) -> tuple[LSTMCell, Weights]:
    """Converts the weights of TensorFlow's `LSTMBlockCell` and `BlockLSTM` ops.

    Args:
        w: `[D + H, 4H]`: the rows for x, then those for h. The gates are in TensorFlow's order:
            input, cell input, forget, output.
        b: `[4H]`.
        wci: The input gate's peephole, `[H]`.
        wcf: The forget gate's peephole, `[H]`.
        wco: The output gate's peephole, `[H]`.
        forget_bias: Added to the forget gate at each step.
        cell_clip: The bound on the cell state. None, 0 and negative values mean no bound. The
            default of `tf.raw_ops.LSTMBlockCell` is 3.
        use_peephole: Whether the peepholes are used. As in TensorFlow, they are otherwise ignored,
            though their shapes are checked.

    Returns:
        An `LSTMCell` and its parameters.

    Raises:
        ShapeError: If the shapes don't fit one another.

    Examples:
        >>> import numpy as np, jrnn
        >>> cell, params = jrnn.interop.from_tf_block(np.ones((3 + 8, 32)), np.zeros(32))
        >>> cell, params["input_kernel"].shape
        (LSTMCell(hidden_size=8, forget_bias=1.0), (3, 32))
    """
    kernel = read("w", w, rank=2)
    rows, width = kernel.shape
    units = width // 4
    if width % 4 or rows <= units:
        raise ShapeError(
            f"w has shape {kernel.shape}, but must be [D + H, 4H] with D and H over 0."
        )
    because = f"w is for {units} units"
    bias = read_shaped("b", b, (width,), because)

    given = {"wci": wci, "wcf": wcf, "wco": wco}
    vectors = {
        name: read_shaped(name, value, (units,), because)
        for name, value in given.items()
        if value is not None
    }
    missing = [name for name in given if name not in vectors]
    if _checks.flag("use_peephole", use_peephole) and missing:
        raise ValueError(f"use_peephole is True, but {', '.join(missing)} is None. Pass all three.")
    if cell_clip is not None and _checks.number("cell_clip", cell_clip) <= 0:
        cell_clip = None

    cell = LSTMCell(units, forget_bias=forget_bias, cell_clip=cell_clip, peephole=use_peephole)
    others = peepholes(*vectors.values()) if use_peephole else {}
    return cell, cell_params(cell, kernel[:-units], kernel[-units:], bias, order="igfo", **others)
