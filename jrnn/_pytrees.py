"""Array operations that apply to every leaf of a pytree."""

from typing import TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")


def where(condition: jax.Array, tree: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda *pair: jnp.where(condition, *pair), tree, otherwise)
