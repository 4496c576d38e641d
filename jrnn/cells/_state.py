"""Makes a cell's state a pytree that Flax and `jax.export` can store."""

from typing import Any, TypeVar, dataclass_transform

from flax import struct

from jrnn._pytrees import exportable

State = TypeVar("State")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def storable_state(cls: type[State]) -> type[State]:
    """Turns a class into a frozen pytree dataclass that is built by keyword.

    Users' files hold the names of the class and of its fields, so neither may change.
    """
    return exportable(struct.dataclass(cls, kw_only=True))


class NamedState:
    """The base of such a state, which lets `nnx.tabulate` show it."""

    def __new__(cls, *_: Any, **fields: Any) -> Any:
        # nnx.tabulate rebuilds a state with descriptions in place of its arrays. It then fails on
        # any dataclass inside a tuple, as in a Stack's state, but can print a dict.
        if any(type(value).__module__ == "flax.nnx.summary" for value in fields.values()):
            return fields
        return super().__new__(cls)
