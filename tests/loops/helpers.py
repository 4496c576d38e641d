"""Compares a program on `jrnn.scan` with the same one on `lax.scan`."""

import functools

import jax
import jax.numpy as jnp

import jrnn
from tests.promotion import default_promotion
from tests.recurrence.helpers import normal
from tests.support import assert_close, tolerance

on_kernel = functools.partial(jrnn.scan, implementation="pallas")


def results_and_gradients(function, arguments):
    def loss(*arguments):
        results = function(*arguments)
        floats = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]
        return sum((jnp.sum(x * normal(1, *x.shape)[0]) for x in floats), 0.0), results

    return jax.jit(jax.grad(loss, range(len(arguments)), has_aux=True))(*arguments)


def assert_same(ours, theirs, *arguments, limit=None):
    """The values, the gradients of all arguments, and the results' types."""
    with default_promotion():
        found = results_and_gradients(ours, arguments)
        types = [jax.make_jaxpr(each)(*arguments).out_avals for each in (ours, theirs)]
        with jax.default_matmul_precision("highest"):
            expected = results_and_gradients(theirs, arguments)
    assert types[0] == types[1]
    assert_close(found, expected, limit or 3 * tolerance())
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert jnp.issubdtype(one.dtype, jnp.inexact) or (one == other).all()


def check(program, *arguments, scan=on_kernel, limit=None):
    """`program` takes a function like `lax.scan`, and then the arguments."""
    with default_promotion():
        assert "jrnn_kernel" in str(jax.make_jaxpr(functools.partial(program, scan))(*arguments))
    both = (functools.partial(program, each) for each in (scan, jax.lax.scan))
    assert_same(*both, *arguments, limit=limit)
