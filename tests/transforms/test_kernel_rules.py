"""The corners of differentiating, mapping and lowering a kernel, tried on a stand-in op."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from jrnn._transforms import apply_kernel
from tests.support import assert_close
from tests.transforms.problems import normal_like
from tests.transforms.stand_in import Layer, layer, total

W, X = normal_like((np.empty((3, 5)), np.empty((4, 3))), seed=0)
ON = np.array([True, False, True, True])


def copies(array, *sizes):
    return normal_like(np.empty(sizes + array.shape), seed=1)


def along_w(function):
    return lambda w, x: jax.jvp(lambda w: function(w, x), (w,), (W,))


def transposed_linearization(f):
    return lambda w, x: jax.linear_transpose(jax.linearize(f, w, x)[1], w, x)(jnp.float32(2))


def transposed_pull_back(f):
    def function(w, x):
        return jax.linear_transpose(jax.vjp(f, w, x)[1], jnp.float32(1))((W, X))

    return function


def both(f):
    return jax.value_and_grad(f, (0, 1))


def summed(f):
    return lambda *arguments: jnp.cos(f(*arguments)).sum()


COMPOSITIONS = {
    "jacrev of jacrev": (lambda f: jax.jacrev(jax.jacrev(f), 1), W, X),
    "jacfwd of jacfwd": (lambda f: jax.jacfwd(jax.jacfwd(f), 1), W, X),
    "grad of jvp": (lambda f: jax.grad(lambda *a: along_w(f)(*a)[1], (0, 1)), W, X),
    "third order": (lambda f: along_w(jax.grad(summed(jax.grad(jax.checkpoint(f))))), W, X),
    "transposed linearization": (transposed_linearization, W, X),
    "transposed pull-back": (transposed_pull_back, W, X),
    "vmap over an inner axis": (lambda f: jax.vmap(both(f), (None, 1)), W, copies(X, 4)),
    "vmap over nothing": (lambda f: jax.vmap(both(f), (None, 0)), W, copies(X, 0)),
    "grad of vmap over nothing": (lambda f: both(summed(jax.vmap(f, (None, 0)))), W, copies(X, 0)),
    "rows outside weights": (
        lambda f: both(summed(jax.vmap(jax.vmap(f, (0, None)), (None, 0)))),
        copies(W, 2),
        copies(X, 3),
    ),
    "weights outside rows": (
        lambda f: jax.vmap(both(summed(jax.vmap(jax.vmap(f, (None, 0)), (None, 0)))), (0, None)),
        copies(W, 2),
        copies(X, 3, 2),
    ),
    "hessian of vmap": (lambda f: jax.hessian(summed(jax.vmap(f, (None, 0)))), W, copies(X, 2)),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition_equals_the_reference(name, kernels):
    transform, *arguments = COMPOSITIONS[name]
    actual, expected = (
        jax.jit(transform(functools.partial(total, on=ON, implementation=each)))(*arguments)
        for each in ("pallas", "scan")
    )
    assert_close(actual, expected)


def test_integer_outputs_have_no_tangent(kernels):
    out, tangent = jax.jvp(lambda x: layer(W, x, ON), (X,), (X,))
    assert_close(out, layer(W, X, ON, "scan"))
    assert tangent["largest"].dtype == jax.dtypes.float0


def test_shared_weights_are_not_looped_over(kernels):
    input_gradient = jax.vmap(jax.grad(total, 1), (None, 0, None))
    assert "while" not in jax.jit(input_gradient).lower(W, copies(X, 3), ON).as_text()


@pytest.mark.parametrize(("argnums", "matmuls"), [(0, 2), (1, 2), ((0, 1), 3)])
def test_unwanted_gradients_are_not_computed(argnums, matmuls):
    with pallas_kernels.simulate(), jax.default_device("cpu"):
        compiled = jax.jit(jax.grad(total, argnums)).lower(W, X, ON).compile()
    assert compiled.as_text().count(" dot(") == matmuls


def test_eager_calls_are_compiled_once(kernels, lowered):
    def calls():
        return total(W, X[:3], ON[:3]), jax.grad(total)(W, X[:3], ON[:3])

    first = calls()
    assert set(lowered) == {"value", "forward", "backward"}
    lowered.clear()
    assert_close(calls(), first, 0)
    assert not lowered


@pytest.mark.parametrize("context", [jax.disable_jit, functools.partial(jax.debug_nans, True)])
def test_debugging_modes(context, kernels):
    with context():
        actual = jax.grad(total)(W, X, ON)
    assert_close(actual, jax.grad(total)(W, X, ON, "scan"))


def test_a_computation_on_the_cpu_takes_the_reference(lowered):
    arguments = jax.device_put((W, X, ON), jax.devices("cpu")[0])
    traced = jax.jit(both(total)).trace(*arguments)
    assert_close(traced.lower().compile()(*arguments), both(total)(*arguments, "scan"))
    assert not lowered
    traced.lower(lowering_platforms=("cuda",))
    assert set(lowered) == {"forward", "backward"}


def test_the_callers_settings_hold_when_lowering_later():
    seen = {}

    @dataclasses.dataclass(frozen=True)
    class Watched(Layer):
        def backward(self, *arguments):
            seen.update(
                simulating=pallas_kernels.simulating(),
                precision=jax.config.jax_default_matmul_precision,
            )
            return super().backward(*arguments)

    def function(w):
        with pallas_kernels.simulate(), jax.default_matmul_precision("bfloat16"):
            return apply_kernel(Watched(), {"w": w}, {"x": X, "on": ON})["y"].sum()

    with jax.default_matmul_precision("highest"):
        jax.jit(jax.grad(function)).lower(W)
    assert seen == {"simulating": True, "precision": "bfloat16"}
