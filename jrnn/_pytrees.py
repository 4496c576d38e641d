"""Operations on every leaf of a pytree, and what lets `jax.export` store jrnn's own pytrees."""

import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Tree = TypeVar("Tree")


def where(condition: jax.Array, tree: Tree, otherwise: Tree) -> Tree:
    """`jnp.where`, with a condition on the leading axes of the leaves."""

    def choose(leaf: jax.Array, other: jax.Array) -> jax.Array:
        added = range(jnp.ndim(condition), max(jnp.ndim(leaf), jnp.ndim(other)))
        return jnp.where(jnp.expand_dims(condition, added), leaf, other)

    return jax.tree.map(choose, tree, otherwise)


def call_as_pytree(fn: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """A call, in which a method's object is an argument like the others."""
    if inspect.ismethod(fn):
        return fn.__func__, (fn.__self__, *args), kwargs
    return fn, args, kwargs


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """A pytree's arrays, and a function that gives the tree with others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    places = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]
    others = dict(enumerate(leaves)) | dict.fromkeys(places)

    def rebuild(arrays: Iterable[Any]) -> Any:
        merged = others | dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, merged.values())

    return [leaves[index] for index in places], rebuild


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"  # JAX has no type for objects and strings
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct)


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
