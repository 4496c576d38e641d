"""Keeps `fuse` from losing an update of a Flax module, or leaking a tracer into one.

Flax is slow to import, and a program that hasn't imported it has no modules.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

_USE_NNX_FUSE = "jrnn.fuse would lose what the function does to an NNX module. Use jrnn.nnx.fuse."
_USE_APPLY = "jrnn.fuse can't call a bound Linen module. Use jrnn.fuse(model.apply)."


def call_purely(fn: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function that is being traced, with its own copies of its arguments."""
    with contextlib.ExitStack() as checks:
        if nnx := sys.modules.get("flax.nnx"):
            checks.enter_context(_leaving_unchanged(nnx, (fn, args, kwargs)))
        if linen := sys.modules.get("flax.linen"):
            checks.enter_context(linen.intercept_methods(_BoundModuleGuard()))
        return fn(*args, **kwargs)


def has_state(value: Any) -> bool:
    """Whether it is an NNX module or variable. NNX must have been imported."""
    nnx = sys.modules["flax.nnx"]
    return isinstance(value, nnx.Pytree | nnx.Variable)


@contextlib.contextmanager
def _leaving_unchanged(nnx: Any, tree: Any) -> Iterator[None]:
    modules = list(filter(has_state, jax.tree.leaves(tree, is_leaf=has_state)))
    before = jax.tree.leaves_with_path(nnx.state(modules))
    try:
        yield
    except sys.modules["flax.errors"].TraceContextError as error:  # of a module in a closure
        raise TypeError(f"{_USE_NNX_FUSE} Pass the module to it as an argument.") from error
    after = jax.tree.leaves_with_path(nnx.state(modules))
    if {path: id(x) for path, x in before} != {path: id(x) for path, x in after}:
        raise TypeError(_USE_NNX_FUSE)


class _BoundModuleGuard:
    """Refuses an outermost call of a module that got its variables before this trace began."""

    depth = 0

    def __call__(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        scope = context.module.scope
        if not self.depth and scope and scope.root.trace_level != get_opaque_trace_state("flax"):
            raise TypeError(_USE_APPLY)
        self.depth += 1
        try:
            return method(*args, **kwargs)
        finally:
            self.depth -= 1
