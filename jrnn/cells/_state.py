"""What lets Flax's tools handle the cells' states, though nothing here imports Flax."""

import dataclasses
import sys
from typing import Any


class NamedState:
    """The base of a state that is a pytree dataclass, such as `LSTMState`."""

    def __new__(cls, *_: Any, **fields: Any) -> Any:
        # nnx.tabulate rebuilds a state with descriptions in place of its arrays. It then fails on
        # any dataclass inside a tuple, as in a Stack's state, but can print a dict.
        if any(type(value).__module__ == "flax.nnx.summary" for value in fields.values()):
            return fields
        # Flax serializes only the types registered with it, and is often imported after jrnn.
        serialization = sys.modules.get("flax.serialization")
        if serialization and not serialization.is_serializable(cls):
            serialization.register_serialization_state(cls, _to_state_dict, _from_state_dict)
        return super().__new__(cls)


def _fields(state: Any) -> dict[str, Any]:
    return {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}


def _to_state_dict(state: Any) -> dict[str, Any]:
    return sys.modules["flax.serialization"].to_state_dict(_fields(state))


def _from_state_dict(state: Any, stored: dict[str, Any]) -> Any:
    if set(stored) != set(_fields(state)):
        raise ValueError(
            f"{type(state).__name__} has the fields {list(_fields(state))}, "
            f"but the stored state has {list(stored)}."
        )
    return type(state)(**sys.modules["flax.serialization"].from_state_dict(_fields(state), stored))
