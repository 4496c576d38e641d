"""Runs a whole function with each of its scans on the kernels."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from jrnn import _checks
from jrnn._pytrees import call_as_pytree, split_arrays
from jrnn.loops._flax import call_purely
from jrnn.loops._jaxprs import evaluate, fuse_scans

Function = TypeVar("Function", bound=Callable[..., Any])


def fuse(fn: Function, *, implementation: str | None = None) -> Function:
    """A function like `fn`, in which each `lax.scan` is a `jrnn.scan`, whoever wrote it.

    So a model in Flax, Equinox or Keras keeps its code and its checkpoints. The function is traced
    at each call, on every platform, so put it inside `jax.jit`. Put it inside `jax.grad` too.

    Args:
        fn: A pure function. Its arguments and results that are no arrays pass through as they are.
        implementation: None, `"scan"` or `"pallas"`, for every scan.

    Raises:
        TypeError: When it is called, if `fn` changes an NNX module or uses a bound Linen module.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, jrnn
        >>> model, xs = nn.RNN(nn.GRUCell(8)), jnp.ones((2, 20, 3))
        >>> variables = model.init(jax.random.key(0), xs)
        >>> jax.jit(jrnn.fuse(model.apply))(variables, xs).shape
        (2, 20, 8)
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, but is {_checks.describe(fn)}.")
    _checks.option("implementation", implementation, (None, "scan", "pallas"))

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        arrays, with_arrays = split_arrays(call_as_pytree(fn, args, kwargs))
        with_results = []

        def call(*tracers: jax.Array) -> list[jax.Array]:
            results, rebuild = split_arrays(call_purely(*with_arrays(tracers)))
            with_results.append(rebuild)
            return results

        closed = jax.make_jaxpr(call)(*arrays)
        # A library's scan often stacks outputs that nothing reads.
        used, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), True)
        changed = fuse_scans(ClosedJaxpr(used, closed.consts), implementation)
        return with_results[0](evaluate(changed, *arrays))

    return cast(Function, fused)
