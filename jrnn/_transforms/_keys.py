"""PRNG keys as plain integers. XLA's partitioner can't be told of a key's hidden axis."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _KeyData:
    data: jax.Array
    impl: Any = dataclasses.field(metadata={"static": True})


def without_keys(tree: Any) -> Any:
    """The pytree, with as many leaves, of which none is a key."""

    def plain(leaf: jax.Array) -> Any:
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return _KeyData(jax.random.key_data(leaf), jax.random.key_impl(leaf)) if is_key else leaf

    return jax.tree.map(plain, tree)


def with_keys(tree: Any) -> Any:
    """`without_keys` undone."""

    def key(node: Any) -> Any:
        is_key = isinstance(node, _KeyData)
        return jax.random.wrap_key_data(node.data, impl=node.impl) if is_key else node

    return jax.tree.map(key, tree, is_leaf=lambda node: isinstance(node, _KeyData))
