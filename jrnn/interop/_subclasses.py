"""Tells the subclasses of another library's layers that still compute their parent's equations."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from jrnn.interop._weights import listed


def known_type(layer: Any, types: Sequence[type], harmless: Collection[str] = ()) -> type | None:
    """The first of `types` that `layer` is an instance of, or None.

    A subclass may add anything, and may replace special methods such as `__init__` and the
    `harmless` names. One that replaces `__call__` or another method is refused.
    """
    base = next((each for each in types if isinstance(layer, each)), None)
    if base is None:
        return None
    replaced = [
        name
        for name in dir(base)
        if name not in harmless
        and (name == "__call__" or not name.startswith("__"))
        and _is_code(original := inspect.getattr_static(base, name, None))
        and inspect.getattr_static(type(layer), name, None) is not original
    ]
    if replaced:
        raise ValueError(
            f"{type(layer).__name__} overrides {listed(replaced)} of {base.__name__}, so its "
            f"equations are unknown. If they are the same, put its weights in a plain "
            f"{base.__name__} and convert that. If not, write them as a jrnn.GatedCell."
        )
    return base


def _is_code(attribute: Any) -> bool:
    return inspect.isfunction(attribute) or isinstance(attribute, property)
