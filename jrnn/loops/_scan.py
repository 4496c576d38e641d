"""`lax.scan`, on the kernels where they apply."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jrnn import _checks
from jrnn.loops._choice import replacement
from jrnn.loops._jaxprs import evaluate, with_equations

Carry = TypeVar("Carry")


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    implementation: str | None = None,
) -> tuple[Carry, Any]:
    """`jax.lax.scan`, whose whole loop is one kernel on a GPU, and so is its backward pass.

    Only rounding differs from `lax.scan`. The step may close over anything, and needn't say which
    axes are a batch. If no kernel can take it, it runs on `lax.scan`, and on a GPU a
    `FallbackWarning` says why.

    Args:
        f: The step, from a carry and one entry of `xs` to the next carry and an output.
        init: The first carry, any pytree.
        xs: A pytree of arrays `[T, ...]`, or None.
        length: T. It is needed only without `xs`.
        reverse: Whether to take the last step first.
        unroll: As for `lax.scan`. The kernels ignore it.
        implementation: None, `"scan"` or `"pallas"`.

    Returns:
        The last carry, and the outputs `[T, ...]`.

    Raises:
        UnsupportedError: If `implementation` is `"pallas"`, and no kernel can take the step.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> def step(level, x):
        ...     level = 0.5 * level + x
        ...     return level, level
        >>> last, levels = jrnn.scan(step, 0.0, jnp.ones(3))
        >>> levels.tolist()
        [1.0, 1.5, 1.75]
    """
    _checks.option("implementation", implementation, (None, "scan", "pallas"))

    def on_scan() -> tuple[Carry, Any]:
        return jax.lax.scan(f, init, xs, length, reverse, unroll)

    config: Any = jax.config
    if config.jax_disable_jit:  # which makes a Python loop of it, for debugging
        return on_scan()
    closed, result = jax.make_jaxpr(on_scan, return_shape=True)()
    equations = [
        replacement(each, implementation) if each.primitive.name == "scan" else each
        for each in closed.eqns
    ]
    return jax.tree.unflatten(
        jax.tree.structure(result), evaluate(with_equations(closed, equations))
    )
