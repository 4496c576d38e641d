"""Steps on which a compiler is apt to differ from `lax.scan`: in rounding, infinities and rules."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from pallas_kernels.recurrence.planner import use_planner
from tests.kernels.test_steps import planner_for, slow
from tests.kernels.test_tracing import with_backward
from tests.promotion import default_promotion
from tests.recurrence.helpers import normal, weighted_sum
from tests.support import assert_close, tolerance

B, T, D = 3, 4, 3


@dataclasses.dataclass(frozen=True)
class Step(jrnn.Cell):
    """`function(params, h, x)` gives the new h, or that and a dict of outputs."""

    function: Any
    size: int

    def init(self, key, input_size):
        shapes = {"W": (input_size, self.size), "R": (self.size, self.size), "b": (self.size,)}
        return {name: jnp.zeros(shape) for name, shape in shapes.items()}

    def initial_state(self, batch_shape):
        return jnp.zeros((*batch_shape, self.size))

    def step(self, params, h, x):
        result = self.function(params, h, x)
        return result if isinstance(result, tuple) else (result, {"h": result})


def check(
    function, size=6, *, state=None, xs=None, loss=weighted_sum, limit=None, implementation="pallas"
):
    """Compares the results, and with a `loss` its gradients."""
    cell = Step(function, size)
    params = {"W": normal(D, size) / 2, "R": normal(size, size) / size, "b": normal(size)}
    arguments = (
        params,
        normal(B, T, D) if xs is None else xs,
        normal(B, size) if state is None else state,
    )

    def on_scan(params, xs, state):
        state, ys = jax.lax.scan(functools.partial(cell.step, params), state, xs.swapaxes(0, 1))
        return state, jax.tree.map(lambda y: y.swapaxes(0, 1), ys)

    def results(run):
        def with_loss(*arguments):
            return loss(result := run(*arguments)), result

        return jax.jit(jax.grad(with_loss, (0, 1, 2), has_aux=True) if loss else run)(*arguments)

    with default_promotion():
        found = results(functools.partial(jrnn.run, cell, implementation=implementation))
        with jax.default_matmul_precision("highest"):
            expected = results(on_scan)
    assert_close(found, expected, limit or 3 * tolerance())


def total(p, h, x):
    return x @ p["W"] + h @ p["R"]


def with_one(value, size, column):
    state = normal(B, size)
    state[1, column] = value
    return state


# Derivatives


@pytest.mark.parametrize(
    "logged",
    [
        lambda p, h, x: jnp.sqrt(h * (h > 0)),
        # It keeps the forward pass from saving the sum that the rest of the derivative reads.
        slow(lambda p, h, x: jnp.sqrt(jnp.abs(x @ p["W"]) * (h > 0))),
    ],
)
def test_an_output_that_the_loss_ignores_has_no_say_in_the_gradients(kernels, logged):
    def step(p, h, x):
        h = jnp.tanh(total(p, h, x))
        return h, {"h": h, "logged": logged(p, h, x) * 0}

    check(step, loss=lambda result: weighted_sum(result[1]["h"]))


def test_a_rule_that_clips_a_weight_s_gradient_does_so_at_each_step(kernels):
    clipped = with_backward(lambda w, g: jnp.clip(g, -0.1, 0.1))

    def step(p, h, x):
        return jnp.tanh(x @ p["W"] + h @ clipped(p["R"]))

    with pytest.warns(jrnn.FallbackWarning, match="must be applied at each step"):
        check(step, implementation=None)


@pytest.mark.slow
def test_a_linear_rule_on_a_weight_stays_on_the_kernel(kernels):
    rounded = jax.custom_vjp(lambda w: jnp.round(8 * w) / 8)
    rounded.defvjp(lambda w: (rounded(w), w), lambda w, g: (jnp.where(jnp.abs(w) < 0.2, g, 0),))
    check(lambda p, h, x: jnp.tanh(x @ p["W"] + h @ rounded(p["R"])))


@pytest.mark.slow
def test_a_rule_with_two_results_gets_both_cotangents_at_once(kernels):
    pair = jax.custom_vjp(lambda z: (jnp.sin(z), jnp.cos(z)))
    pair.defvjp(
        lambda z: (pair(z), z), lambda z, g: (jnp.tanh(g[0] * jnp.cos(z) - g[1] * jnp.sin(z)),)
    )

    def step(p, h, x):
        sine, cosine = pair(total(p, h, x))
        return cosine * (sine + h)

    check(step)


@pytest.mark.slow
def test_a_rule_that_is_called_twice_on_one_array_is_applied_twice(kernels):
    tamed = jax.jit(with_backward(lambda x, g: jnp.tanh(3 * g)))
    check(lambda p, h, x: jnp.tanh(tamed(h) @ p["R"] + tamed(h) + x @ p["W"]))


@pytest.mark.parametrize("size", [6, 64])
def test_scan_s_tangent_ignores_a_parameter_that_is_held_still(size):
    """The slope by the exponent is NaN where the base is negative."""
    cell = Step(lambda p, h, x: jnp.tanh(total(p, h, x)) ** p["b"][None] - jnp.sin(h) / 3, size)
    params = {"W": normal(D, size), "R": normal(size, size) / size, "b": np.full(size, 2, "f4")}

    def on_scan(xs):
        step = functools.partial(cell.step, params)
        return jax.lax.scan(step, jnp.zeros((B, size)), xs.swapaxes(0, 1))[0]

    def run(xs):
        return jrnn.run(cell, params, xs, implementation="scan")[0]

    xs = normal(B, T, D)
    assert_close(jax.jvp(run, [xs], [xs]), jax.jvp(on_scan, [xs], [xs]))


# Infinities


@pytest.mark.parametrize(
    "schedule", ["block", *map(slow, ["cluster", "packet", "counter", "step"])]
)
def test_a_shift_keeps_an_infinity_in_its_place(kernels, schedule):
    def viterbi(p, h, x):
        moved = jnp.concatenate([jnp.full_like(h[:, :1], -jnp.inf), h[:, :-1]], -1)
        return jnp.maximum(h, moved) + x @ p["W"]

    with use_planner(planner_for(schedule)):
        check(viterbi, 101, state=with_one(np.inf, 101, 40), loss=None)


@pytest.mark.slow
def test_blocks_keep_an_infinity_to_themselves(kernels):
    def step(p, h, x):
        blocks = jnp.einsum("bnk,nkj->bnj", h.reshape(B, 2, 3), p["R"][:, :3].reshape(2, 3, 3))
        h = jnp.tanh(blocks.reshape(h.shape) + x @ p["W"])
        return h, {"h": h, "sum": h[:, :3].sum(-1)}

    check(step, state=with_one(np.inf, 6, 5), loss=None)


@pytest.mark.slow
def test_a_sum_of_squared_distances_may_be_infinite(kernels):
    def step(p, h, x):
        distance = ((h - h.max(-1, keepdims=True)) ** 2).sum(-1, keepdims=True)
        return jnp.tanh(x @ p["W"] + 1 / (1 + distance))

    check(step, state=with_one(-np.inf, 6, 2), loss=None)


@pytest.mark.slow
@pytest.mark.parametrize("column", [0, 16, 21])
def test_the_mean_beside_a_variance_may_be_infinite(kernels, column):
    def step(p, h, x):
        return h + x @ p["W"], {"mean": h.mean(-1), "variance": h.var(-1)}

    check(step, 40, state=with_one(np.inf, 40, column), loss=None)


# Rounding


def in_16_bits(x, weights):
    return jnp.dot(x.astype("bfloat16"), weights.astype("bfloat16"), preferred_element_type="f4")


@pytest.mark.slow
@pytest.mark.bfloat16
def test_a_sum_with_a_float32_term_is_not_saved_in_16_bits(kernels):
    def step(p, h, x):
        return jnp.sin(in_16_bits(x[:, 1:], p["W"][1:]) + in_16_bits(h, p["R"]) + x[:, :1] * p["b"])

    check(step, xs=normal(B, T, D) + np.float32([300, 0, 0]), limit=tolerance("bfloat16"))


@pytest.mark.slow
@pytest.mark.bfloat16
def test_a_float32_state_is_not_read_back_from_a_16_bit_operand(kernels):
    def step(p, phase, x):
        change = in_16_bits(x, p["W"]) + 1e-3 * in_16_bits(phase, p["R"])
        return phase + jnp.tanh(change), {"y": jnp.sin(phase)}

    check(step, state=300 + normal(B, 6), limit=tolerance("bfloat16"))


# Shapes and types


def squeezed(p, h, x):
    """With one row, squeeze would drop the batch axis too."""
    scores = jnp.squeeze(total(p, h, x).reshape(-1, 2, 3, 1))
    return jax.nn.softmax(scores, axis=1).reshape(h.shape)


def long_sum(p, h, x):
    summed = functools.reduce(lambda so_far, _: so_far + h, range(1100), h)
    return jnp.tanh(x @ p["W"] + summed.mean(-1, keepdims=True) / 1100)


STEPS = {
    "squeezed": squeezed,
    "one row set apart": lambda p, h, x: jnp.tanh(total(p, h, x.at[0].set(0))),
    "the batch size": lambda p, h, x: jnp.tanh(total(p, h, x)) / len(h),
    "a dot with a number": lambda p, h, x: jnp.tanh(jnp.dot(h, 0.5) + x @ p["W"]),
    "a dot with integers": lambda p, h, x: jnp.abs(
        jnp.tanh(x @ p["W"] + (h @ jnp.arange(6))[:, None] / 6)
    ),
    "an inner product with integers": lambda p, h, x: jnp.abs(
        jnp.tanh(x @ p["W"] + jnp.einsum("bh,bh->b", h, (x @ p["W"] > 0).astype(int))[:, None])
    ),
    "an outer product": lambda p, h, x: jnp.tanh(
        jnp.outer(x[:, 0], p["b"]) + jnp.outer(h[:, 0], p["b"])
    ),
    "one matrix for both halves": lambda p, h, x: jnp.tanh(
        jnp.einsum(
            "bmnk,nkj->bmnj", jnp.tile(h, 2).reshape(B, 2, 2, 3), p["R"][:, :3].reshape(2, 3, 3)
        )[:, 1].reshape(h.shape)
        + x @ p["W"]
    ),
    "a long sum": long_sum,
}


@pytest.mark.parametrize("name", [name if name == "squeezed" else slow(name) for name in STEPS])
def test_a_step_is_compiled_as_it_is_written(kernels, name):
    with jax.default_matmul_precision("highest"):
        check(STEPS[name], limit=1e-4)
