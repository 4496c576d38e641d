"""Which gate functions the kernels take, and that they compute what JAX does."""

import functools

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


def as_float(x):
    return x.astype(jnp.float32)


def as_int(x):
    return x.astype(jnp.int32)


def with_backward(rule):
    """The identity, with `rule(x, g)` for its derivative."""
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return function


def with_tangent(rule):
    """The identity, with `rule(x, t)` for its derivative in forward mode."""
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda xs, ts: (xs[0], rule(xs[0], ts[0])))
    return function


def printing(x):
    jax.debug.print("{}", x)
    return x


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
    lambda x: x * (jnp.round(x) + jax.lax.round(4 * x) + jnp.trunc(x)),
    lambda x: jnp.where(x * x * 0.5 - jnp.exp(-1 / 10.0) > x**5 + jnp.square(x), x, jnp.tanh(x)),
    lambda x: x * as_float(jnp.maximum(x > 1, x < 0) ^ ((x > 2) == (x > -2)) | ((x > 0) < (x > 1))),
    lambda x: x * as_float(jax.lax.div(abs(as_int(9 * x)) ** 2, as_int(x)) + jnp.sign(~as_int(x))),
    lambda x: jax.lax.select_n(jnp.clip(as_int(x), 0, 2), x, x * x, -x),
    lambda x: (2 * x[None, ..., None]).T.sum(0).T.max(0) + x.ravel().reshape(x.shape),
]


def trace(function, count=1, hidden=4, batch=2):
    return Gates(function, hidden=hidden, count=count, states=1, unit_params=0, batch=batch)


def on_state(function, **sizes):
    return trace(lambda operands: [function(operands.state[0])], **sizes)


def values_and_slopes(xs, functions=FUNCTIONS):
    """Each function at `xs`, and its derivative, with one thread for each x."""

    def kernel(gpu, xs, results, _):
        [x] = gpu.unpack(gpu.load(xs.at(0, gpu.thread)))
        operands = Operands([], [x], [x], [])
        for index, gates in enumerate(map(on_state, functions)):
            [value] = gates.apply(gpu, operands)
            [slope] = gates.pull_back(gpu, gates.linearize(gpu, operands), [jnp.float32(1)]).state
            gpu.store(results.at(index, 2 * gpu.thread), gpu.pack([value, slope]))

    results = jax.ShapeDtypeStruct((len(functions), 2 * WARPGROUP), jnp.float32)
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


def test_rounding_is_exact(kernels):
    halves = np.arange(-8, 8, dtype=np.float32) / 2
    edges = [np.nextafter(halves, np.float32(side)) for side in (-9, 9)]
    extremes = np.float32([2**23 - 0.5, 2**23 + 1, -(2**24), 1e30, np.inf, -np.inf, np.nan])
    xs = np.resize(np.concatenate([halves, *edges, extremes]), WARPGROUP)
    functions = [jnp.round, jax.lax.round]
    results = jax.jit(lambda xs: values_and_slopes(xs, functions))(xs)
    np.testing.assert_array_equal(results[:, ::2], [function(xs) for function in functions])


def test_a_comparison_sees_a_tiny_sigmoid(kernels):
    def function(x):
        return as_float(nn.sigmoid(10 * x) > 1e-10)

    results = jax.jit(lambda xs: values_and_slopes(xs, [function]))(XS)
    np.testing.assert_array_equal(results[0, ::2], function(XS))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (nn.softmax, "reduce_max"),
        (lambda x: x - x.mean(), "reduce_sum"),
        (lambda x: x - x.mean(0, keepdims=True), "mixes units or rows in `reduce_sum`"),
        (lambda x: x * jnp.ones_like(x).sum(), "reduce_sum"),
        (lambda x: x / len(x), "depends on the batch size"),
        (lambda x: x if len(x) == 2 else -x, "depends on the batch size"),
        (jnp.flip, "rev"),
        (lambda x: jnp.cumsum(x, -1), "cumsum"),
        (lambda x: x * jnp.arange(4.0)[None], "iota"),
        (lambda x: x * np.arange(4, dtype="f4")[None], "closes over an array"),
        (lambda x: x * np.float32([[0, -0.0, 0, 0]]), "closes over an array"),
        (lambda x: (x[:, None] * x[..., None])[:, 0], "mixes units"),
        (lambda x: x * x[:1], "slice"),
        (lambda x: x.T.reshape(x.shape), "transpose"),
        (lambda x: x.reshape(x.shape[::-1]).T, "transpose"),
        (lambda x: x.reshape(-1, 2, 2).swapaxes(1, 2).reshape(x.shape), "transpose"),
        (lambda x: jax.lax.reshape(x, x.shape, (1, 0)), "transpose"),
        (lambda x: x + x.T.reshape(x.shape), "mixes units or rows in `add`"),
        (lambda x: x.ravel(), "another shape"),
        (lambda x: x.astype(jnp.bfloat16).astype(x.dtype), "bfloat16"),
        (jax.lax.lgamma, "lgamma"),
        (printing, "side effect"),
        (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback"),
        (lambda x: functools.reduce(lambda y, _: -y, range(3001), x), "over 3000 operations"),
        (with_backward(lambda x, g: g * g.sum(-1, keepdims=True)), "derivative that mixes"),
        (with_backward(lambda x, g: g * x.sum(0, keepdims=True)), "derivative that mixes"),
        (with_backward(lambda x, g: g / len(g)), "depends on the batch size"),
        (with_backward(lambda x, g: printing(g)), "derivative that has a side effect"),
        (with_tangent(lambda x, t: t - t.mean(-1, keepdims=True)), "derivative that mixes"),
    ],
)
def test_other_functions_are_refused_by_name(function, reason):
    with pytest.raises(NotElementwiseError, match=reason):
        on_state(function)


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x - x.mean(0, keepdims=True), {"batch": 1}),
        (lambda x: x.T, {"batch": 4}),
        (lambda x: x + x.T, {"batch": 4}),
    ],
)
def test_no_coincidence_of_sizes_hides_mixing(function, sizes):
    with pytest.raises(NotElementwiseError, match="mixes units"):
        on_state(function, **sizes)


@pytest.mark.parametrize("sizes", [{}, {"batch": 1}, {"hidden": 1}, {"batch": 4}])
@pytest.mark.parametrize(
    "function",
    [
        jax.vmap(jax.vmap(jnp.sin)),
        jax.vmap(jnp.sin, in_axes=1, out_axes=1),
        lambda x: jnp.sin(x.T).T,
        lambda x: jnp.sin(x.ravel()).reshape(x.shape),
        lambda x: jnp.sin(x[:, None]).sum(1),
        lambda x: (jnp.sin(x), nn.softmax(x))[0],
        lambda x: jnp.sin(x) if x.ndim == 2 else x,
    ],
)
def test_moving_the_entries_about_changes_nothing(function, sizes):
    assert on_state(function, **sizes) == on_state(jnp.sin, **sizes) != on_state(jnp.cos, **sizes)


def test_an_array_of_one_value_is_a_constant():
    assert on_state(lambda x: x * np.full(x.shape, 0.1)) == on_state(lambda x: x * 0.1)


def test_python_scalars_may_be_64_bits_wide():
    def function(x):
        return jnp.clip(x, -1, 2.0) * 2**30 + jnp.where(x > 0, x, 0.1) ** 2.5

    narrow = on_state(function)
    with jax.enable_x64(True):
        assert on_state(function) == narrow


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


@pytest.mark.parametrize("function", [jnp.tanh, nn.sigmoid, nn.silu, steeper, lambda x: x**2.0])
def test_a_smooth_function_does_not_branch(function):
    assert not on_state(function).branches


def test_a_sum_is_not_merged_if_its_terms_differ_in_the_derivative():
    def function(operands):
        x, h = operands.from_input, operands.from_hidden
        return [(jax.lax.stop_gradient(x[0]) + h[0]) * (x[1] + steeper(h[1])) * (h[2] + x[2])]

    assert trace(function, count=3).separate == (0, 1)


class Fusing:
    """A thread whose values are float64, so that only an explicit FMA rounds to float32.

    A compiler that fuses a product and a sum skips a rounding in the same way.
    """

    def multiply_add(self, a, b, c):
        return np.float64(np.float32(a * b + c))


def test_a_condition_is_rounded_at_each_operation_in_both_directions():
    gates = on_state(lambda x: jnp.where(x * x - 1 > 2**-11, x, 0))
    operands = Operands([], [np.float64(1 + 2**-12)], [0.0], [])  # x * x is 1 + 2⁻¹¹ once rounded
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        [value] = gates.apply(Fusing(), operands)
        [slope] = gates.pull_back(Fusing(), gates.linearize(Fusing(), operands), [1.0]).state
    assert (float(value), float(slope)) == (0, 0)
