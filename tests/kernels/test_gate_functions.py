"""Which gate functions the kernels take, and that they compute what JAX does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import pallas_kernels
from pallas_kernels.recurrence import Gates, NotElementwiseError, Operands
from pallas_kernels.simt import WARPGROUP, Grid, launch
from tests.support import relative_error


@jax.custom_vjp
def steeper(x):
    return x


steeper.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))

FUNCTIONS = [
    *(nn.sigmoid, jnp.tanh, nn.relu, nn.relu6, nn.leaky_relu, nn.elu, nn.selu, nn.gelu, nn.silu),
    *(nn.softplus, nn.log_sigmoid, nn.soft_sign, nn.hard_sigmoid, nn.hard_tanh, nn.mish),
    *(jnp.sin, jnp.cos, jnp.tan, jnp.arctan, jnp.sinh, jnp.arcsinh, jnp.exp2, jnp.square, steeper),
    lambda x: nn.gelu(x, approximate=False) + jax.lax.erf(x),
    lambda x: jnp.log(nn.sigmoid(10 * x - 20)),
    lambda x: jnp.sqrt(jnp.abs(x)) + jax.lax.rsqrt(1 + x**2) + (1 + x * x) ** -2 + 2.0**x,
    lambda x: x * jnp.sign(x) + jnp.floor(x) + jnp.ceil(x) + jax.lax.clamp(-1.0, x, 1.0),
    lambda x: x * ((x > 0) & ~(x >= 1) | jnp.isnan(x)).astype(x.dtype) * jax.lax.stop_gradient(x),
    jax.checkpoint(lambda x: jnp.where(jnp.isfinite(x), x, 0) * jnp.ones_like(x)),
]


def trace(function, count=1):
    return Gates(function, hidden=4, count=count, states=1, unit_params=0)


def on_state(function):
    return trace(lambda operands: [function(operands.state[0])])


def values_and_slopes(xs):
    """Each function at `xs`, and its derivative, with one thread for each x."""

    def kernel(gpu, xs, results, _):
        [x] = gpu.unpack(gpu.load(xs.at(0, gpu.thread)))
        operands = Operands([], [x], [x], [])
        for index, gates in enumerate(map(on_state, FUNCTIONS)):
            [value] = gates.apply(gpu, operands)
            [slope] = gates.pull_back(gpu, gates.linearize(gpu, operands), [jnp.float32(1)]).state
            gpu.store(results.at(index, 2 * gpu.thread), gpu.pack([value, slope]))

    results = jax.ShapeDtypeStruct((len(FUNCTIONS), 2 * WARPGROUP), jnp.float32)
    return launch(kernel, Grid("functions", 1, WARPGROUP, 0), inputs=xs[None], outputs=results)[0]


XS = np.linspace(-3, 3, WARPGROUP, dtype=np.float32)


def test_functions_and_their_derivatives_equal_jax(kernels):
    def expected(xs):
        return [jnp.stack(jax.vmap(jax.value_and_grad(f))(xs), axis=1).ravel() for f in FUNCTIONS]

    pairs = zip(jax.jit(values_and_slopes)(XS), jax.jit(expected)(XS), strict=True)
    errors = np.array([relative_error(*pair) for pair in pairs])
    assert errors.max() < (1e-5 if pallas_kernels.simulating() else 1e-4), errors


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")
def test_every_function_lowers_for_cuda():
    lowered = jax.jit(values_and_slopes).trace(XS).lower(lowering_platforms=("cuda",))
    assert "@mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (nn.softmax, "reduce_max"),
        (lambda x: x - x.mean(), "reduce_sum"),
        (jnp.flip, "rev"),
        (jnp.cumsum, "cumsum"),
        (lambda x: x * jnp.arange(4.0), "iota"),
        (lambda x: x * np.arange(4, dtype="f4"), "closes over an array"),
        (lambda x: (x[:, None] * x[None, :])[0], "mixes units"),
        (lambda x: x.astype(jnp.bfloat16).astype(x.dtype), "bfloat16"),
        (jax.lax.lgamma, "lgamma"),
    ],
)
def test_other_functions_are_refused_by_name(function, reason):
    with pytest.raises(NotElementwiseError, match=reason):
        on_state(function)


def test_only_gates_that_are_just_summed_are_merged():
    def function(operands):
        x, h = operands.from_input, operands.from_hidden
        return [
            (x[0] + h[0]) * (x[1] - h[1]) * (x[2] + h[2]) * h[2] * (x[3] + h[4]) * (x[4] + h[3])
        ]

    gates = trace(function, count=5)
    assert (gates.separate, gates.needed_state) == ((1, 2, 3, 4), ())


@pytest.mark.parametrize(
    "function", [nn.relu, jnp.abs, jnp.floor, lambda x: jnp.where(x > 1, 0, x)]
)
def test_a_function_that_jumps_branches(function):
    assert on_state(function).branches


@pytest.mark.parametrize("function", [jnp.tanh, nn.sigmoid, nn.silu, steeper])
def test_a_smooth_function_does_not_branch(function):
    assert not on_state(function).branches
