"""The two activation options of `LSTMCell` and `GRUCell`."""

import inspect
from typing import Any

from jrnn import _checks

_EXAMPLES = {"state_activation": "jax.nn.relu", "gate_activation": "jax.nn.hard_sigmoid"}


def check_activations(cell: Any, base: Any) -> None:
    """Checks the options of `base`, but for those that a subclass defines for itself.

    Version 0.1.0 had neither, so a subclass may have its own field or method by either name.
    """
    for name, example in _EXAMPLES.items():
        field = base.__dataclass_fields__[name]
        if cell.__dataclass_fields__[name] is not field:
            continue
        value, of_class = getattr(cell, name), inspect.getattr_static(type(cell), name)
        # dataclasses.replace passes on a subclass's method, still bound to the old cell.
        is_given = value is not field.default and getattr(value, "__func__", value) is not of_class
        if is_given or of_class is field.default:
            cell._check_field(name, _checks.function, example=example)
        else:
            vars(cell).pop(name, None)  # it would hide what the subclass defines
