"""What the recurrence kernels are given, and what they dropout_mask for the backward pass.

Last axes are laid out as `thread_tile.py` says. In the kernels, these tuples hold buffers.
"""

from typing import Any, NamedTuple


class Controls(NamedTuple):
    """What steers each row. Any of them may be None.

    Attributes:
        flags: `[B, T, directions]` int32, of `REAL` and `RESET_AFTER`.
        reset_state: `[B, ...]` for each part of the state: what a reset replaces it with.
        dropout_mask: `[B, ...]`, recurrent dropout's factor on the h that enters the product.
    """

    flags: Any = None
    reset_state: Any = None
    dropout_mask: Any = None


class Saved(NamedTuple):
    """Each step's operands, as `[B, T, ...]` arrays.

    Attributes:
        from_input: Every gate's, with the bias, and with `from_hidden` unless the gate is separate.
        from_hidden: The separate gates', or None.
        hidden: The h that entered the product.
        state: The parts of the state that `saved_state` lists, in float32.
    """

    from_input: Any
    from_hidden: Any
    hidden: Any
    state: Any
