"""Operations on every leaf of a pytree, and what lets `jax.export` store jrnn's own pytrees."""

import json
from typing import TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")


def where(condition: jax.Array, tree: Tree, otherwise: Tree) -> Tree:
    """`jnp.where`, with a condition on the leading axes of the leaves."""

    def choose(leaf: jax.Array, other: jax.Array) -> jax.Array:
        added = range(jnp.ndim(condition), max(jnp.ndim(leaf), jnp.ndim(other)))
        return jnp.where(jnp.expand_dims(condition, added), leaf, other)

    return jax.tree.map(choose, tree, otherwise)


def exportable(cls: type[Tree]) -> type[Tree]:
    """Registers a named tuple, or a pytree whose static part is a tuple of plain values.

    Users' exported functions hold the class's name, so that may not change.
    """
    name = f"jrnn.{cls.__name__}"
    if issubclass(cls, tuple):
        return jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=name,
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
    )
