"""Whatever `gates` does, `run` gives scan's results: on the kernel, or on scan with a reason."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import jrnn
from jrnn import _platform
from jrnn._self_check._gate import kernel_type
from tests.kernels.test_elementwise import as_float, as_int
from tests.kernels.test_tracing import with_backward, with_tangent
from tests.recurrence.helpers import TraceCell, TraceState, differentiator, normal, random_params
from tests.support import assert_close, tolerance

BATCH, STEPS, UNITS = 4, 3, 4  # B = H, so that a transpose keeps the shape


def with_forward(rule):
    """The identity, which becomes `rule` when it is differentiated."""
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (rule(x), None), lambda _, g: (g,))
    return function


spike = jax.custom_jvp(lambda x: as_float(x > 0))
spike.defjvps(lambda t, _, x: t / (1 + jnp.abs(x)) ** 2)


def clip_norm(x, g):
    return g / jnp.maximum(1, jnp.sqrt(jnp.sum(g * g, -1, keepdims=True)))


SMOOTH = [
    lambda x, y: x * y,
    lambda x, y: x - 0.5 * y,
    lambda x, y: nn.sigmoid(x) * y,
    lambda x, y: jnp.sin(x) / (2 + y**2),
    lambda x, y: lax.stop_gradient(x) + y,
    lambda x, y: with_backward(lambda x, g: g * jnp.cos(x))(x) + y,
    lambda x, y: with_backward(lambda x, g: jnp.tanh(g))(x * y),
    lambda x, y: with_tangent(lambda x, t: t * x)(x) - y,
    lambda x, y: with_forward(jnp.cos)(x) * y,
    lambda x, y: jax.vmap(jax.vmap(jax.grad(lambda a, b: jnp.sin(a * b))))(x, y),
    lambda x, y: jax.vmap(lambda a, b: a * jnp.tanh(b), in_axes=1, out_axes=1)(x, y),
    lambda x, y: (x.T * y.T).T,
    lambda x, y: (x.ravel() - y[..., None].sum(-1).ravel()).reshape(x.shape),
    jax.checkpoint(lambda x, y: jnp.tanh(x + y) / x.shape[-1]),
    lambda x, y: x - y.mean(-1, keepdims=True),
    lambda x, y: jax.vmap(lambda a, b: a * jnp.tanh(b.sum()))(x, y),
    lambda x, y: x * np.full(x.shape, 0.7, "f4") + y,
    lambda x, y: x + y / len(y),
    lambda x, y: with_backward(lambda x, g: g / g.shape[0])(x) + y,
    lambda x, y: with_forward(nn.softmax)(x) + y,
]
BRANCHING = [
    lambda x, y: jnp.where(x > y, x, 0.5 * y),
    lambda x, y: jnp.maximum(x, y) - jnp.clip(y, -0.3, 0.3),
    lambda x, y: spike(x) * y + nn.relu(x),
    lambda x, y: jnp.round(x) * y + jnp.abs(x),
    lambda x, y: as_float(lax.div(as_int(3 * x), 2)) * y + x,
    jax.vmap(jax.vmap(lambda a, b: lax.cond(a > 0, jnp.add, jnp.multiply, a, b))),
]
MIXING = [
    lambda x, y: y * x.max(0, keepdims=True),
    lambda x, y: y + x.T,
    lambda x, y: with_backward(lambda x, g: g.T)(x) + y,
    lambda x, y: with_tangent(lambda x, t: t - t.mean(0, keepdims=True))(x) + y,
]


@dataclasses.dataclass(frozen=True)
class DrawnCell(TraceCell):
    """Each of its `steps` is a function of the value so far and of the operand with a number."""

    steps: tuple = ()

    def gates(self, unit_params, state, from_input, from_hidden):
        first, second = (x + h for x, h in zip(from_input, from_hidden, strict=True))
        operands = [second, state.h, state.trace, unit_params["gain"], from_hidden[1]]
        value = first
        for function, operand in self.steps:
            value = function(value, operands[operand])
        # The gain always counts. A gradient that cancels to zero would have no relative error.
        trace = 0.5 * state.trace + jnp.sin(value + 0.25 * unit_params["gain"])
        return TraceState(trace=trace, h=jnp.tanh(value + second))


def draw_cell(seed, *groups):
    """A cell with a function from each of the groups, in any order."""
    generator = random.Random(seed)
    steps = [(generator.choice(group), generator.randrange(5)) for group in groups]
    generator.shuffle(steps)
    return DrawnCell(UNITS, steps=tuple(steps))


def coarse(tree):
    """Multiples of 1/8, whose products with one another are exact in any matmul type."""
    return jax.tree.map(lambda leaf: np.round(8 * leaf) / 8, tree)


def assert_kernel_equals_scan(cell, dtype, *, exact_matmuls):
    """With `exact_matmuls`, the two see the same operands, and so must take the same branches."""
    params, xs, dtype = random_params(cell, 3), normal(BATCH, STEPS, 3), kernel_type(dtype)
    if exact_matmuls:  # h, which isn't coarse, is left out of them
        params, xs = coarse((params, xs))
        params |= {"bias": params["bias"] + 0.0437, "gain": params["gain"] + 0.0291}
        params["recurrent_kernel"] *= 0
    on_kernel, on_scan = (
        differentiator(cell, dtype=dtype, implementation=name)(params, xs)
        for name in ("pallas", "scan")
    )
    assert_close(on_kernel, on_scan, 3 * tolerance(dtype))


TYPES = ["float32", "bfloat16", "float16"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_smooth_function_runs_on_the_kernel_as_on_scan(seed, kernels):
    cell = draw_cell(seed, SMOOTH, SMOOTH, SMOOTH, SMOOTH)
    assert_kernel_equals_scan(cell, TYPES[seed % 3], exact_matmuls=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_branching_function_runs_on_the_kernel_as_on_scan(seed, kernels):
    cell = draw_cell(seed, SMOOTH, SMOOTH, BRANCHING, BRANCHING)
    assert_kernel_equals_scan(cell, TYPES[seed % 3], exact_matmuls=True)


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")
def test_a_cell_with_all_these_functions_lowers_for_cuda(monkeypatch):
    monkeypatch.setattr(_platform, "unsupported_reason", lambda: None)
    cell = DrawnCell(UNITS, steps=tuple((function, 1) for function in SMOOTH + BRANCHING))
    arguments = random_params(cell, 3), normal(BATCH, STEPS, 3)
    traced = differentiator(cell, implementation="pallas").trace(*arguments)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 2


def decide(cell, batch=BATCH):
    xs = jax.ShapeDtypeStruct((batch, STEPS, 3), jnp.float32)
    (decision,) = jrnn.explain(jrnn.run, cell, random_params(cell, 3), xs)
    return decision


@pytest.mark.parametrize("seed", range(len(MIXING)))
def test_a_random_function_that_mixes_goes_to_scan(seed, kernels):
    decision = decide(draw_cell(seed, SMOOTH, BRANCHING, [MIXING[seed]]))
    assert decision.implementation == "scan"
    assert "mixes rows" in decision.reason


def test_a_derivative_that_sums_gets_scans_gradient(kernels):
    cell = jrnn.ElmanCell(UNITS, activation=lambda x: with_backward(clip_norm)(jnp.tanh(x)))
    arguments = random_params(cell, 3), normal(BATCH, STEPS, 3)
    results = (differentiator(cell, implementation=name)(*arguments) for name in ("pallas", "scan"))
    assert_close(*results)


def test_a_custom_rule_gives_the_value_only_under_differentiation(implementation):
    cell = jrnn.ElmanCell(UNITS, activation=lambda x: with_forward(lambda x: x + 1)(0 * x))

    def total(xs):
        return jrnn.run(cell, random_params(cell, 3), xs, implementation=implementation)[1].mean()

    xs = normal(BATCH, 1, 3)
    assert (total(xs), jax.value_and_grad(total)(xs)[0]) == (0, 1)


def asserting(condition):
    def activation(x):
        if not condition(x):
            raise AssertionError
        return x

    return activation


def substeps(count):
    return lambda x: functools.reduce(lambda y, _: y + 0.01 * jnp.sin(y), range(count), x)


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (asserting(lambda x: x.ndim == 2), "the fused kernel applies"),
        (jnp.round, "the fused kernel applies"),
        (substeps(400), "the fused kernel applies"),
        (asserting(lambda x: len(x) == BATCH), "the fused kernel applies"),
        (with_backward(lambda x, g: 1 / 0), "ZeroDivisionError"),
        (lambda x: lax.fori_loop(0, 9999, lambda _, y: y / 2, x), "`scan`"),
    ],
)
def test_probing_a_function_never_crashes(activation, reason, kernels):
    assert reason in decide(jrnn.ElmanCell(UNITS, activation=activation)).reason


def test_a_function_is_traced_for_the_batch_that_it_is_given(kernels):
    cell = jrnn.ElmanCell(UNITS, activation=lambda x: x if len(x) < 100 else lax.lgamma(x))
    assert [decide(cell, batch).implementation for batch in (4, 100)] == ["pallas", "scan"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    gate: jax.Array
    memory: jax.Array

    @property
    def h(self):
        return self.gate * self.memory


class FactorCell(jrnn.GatedCell):
    num_gates = 1

    def initial_state(self, batch_shape, *, dtype=jnp.float32):
        return Factors(*[super().initial_state(batch_shape, dtype=dtype)] * 2)

    def gates(self, unit_params, state, from_input, from_hidden):
        return Factors(nn.sigmoid(from_hidden[0]), state.memory + from_input[0])


def test_a_state_may_compute_its_h(kernels):
    assert_kernel_equals_scan(FactorCell(UNITS), "float32", exact_matmuls=False)


@pytest.mark.parametrize(("first", "every"), [(0.0, None), (0.0, 2), (1.0, None), (-0.0, None)])
def test_only_a_first_state_of_zeros_goes_unread(kernels, first, every):
    class Signs(jrnn.Cell):
        output_size = 2

        def init(self, key, input_size, dtype=None):
            return {}

        def initial_state(self, batch_shape):
            return jnp.full((*batch_shape, 2), first, jnp.float32)

        def step(self, params, state, x):
            return state + x, state

    xs = np.ones((3, 4, 2), np.float32)
    _, ys = jrnn.run(Signs(), {}, xs, checkpoint_every=every, implementation="pallas")
    np.testing.assert_array_equal(ys, first + xs.cumsum(axis=1) - 1)
    np.testing.assert_array_equal(np.signbit(ys[:, :1]), np.signbit(first))
