"""Random arguments made in NumPy, which compiles nothing, and cells as a user would write them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import jrnn


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_like(template, seed=0):
    """Values of order 1/2, and smaller in a tall matrix, so that gates don't saturate."""
    generator = np.random.default_rng(seed)

    def draw(leaf):
        scale = leaf.shape[0] ** -0.5 if leaf.ndim == 2 and leaf.shape[0] > 4 else 0.5
        return generator.standard_normal(leaf.shape, np.float32) * np.float32(scale)

    return jax.tree.map(draw, template)


@functools.cache
def _params_shapes(layer, input_size):
    return jax.eval_shape(lambda: layer.init(jax.random.key(0), input_size))


def random_params(layer, input_size, seed=0):
    """Unlike those of `init`, none is zero or one, so that each shows in the results."""
    return random_like(_params_shapes(layer, input_size), seed)


def random_state(layer, batch_shape, seed=1):
    generator = np.random.default_rng(seed)
    template = jax.eval_shape(lambda: layer.initial_state(batch_shape))
    return jax.tree.map(lambda leaf: generator.uniform(-1, 1, leaf.shape).astype("f4"), template)


def bits(*rows):
    """`bits("110", "011")` is a boolean array `[2, 3]`."""
    return np.array([[digit == "1" for digit in row] for row in rows])


def take(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def all_finite(tree):
    return all(np.isfinite(np.asarray(leaf, float)).all() for leaf in jax.tree.leaves(tree))


def assert_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def runner(layer, **options):
    """A jitted `run(params, xs, state=None, **arrays)`."""
    return jax.jit(functools.partial(jrnn.run, layer, **options))


def differentiator(layer, **options):
    """A jitted `(params, xs, state, **arrays) -> (state, ys), gradients of the first three`.

    Every value of the result has a weight of its own in the loss.
    """

    def loss(inputs, arrays):
        result = jrnn.run(layer, *inputs, **options, **arrays)
        return weighted_sum(result), result

    @jax.jit
    def differentiate(params, xs, state=None, **arrays):
        gradients, result = jax.grad(loss, has_aux=True)((params, xs, state), arrays)
        return result, gradients

    return differentiate


def weighted_sum(tree):
    """Works on NumPy's arrays and on JAX's."""
    total = 0
    for seed, leaf in enumerate(jax.tree.leaves(tree)):
        wide = np.float64 if leaf.dtype == np.float64 else np.float32
        total += (leaf.astype(wide) * normal(*leaf.shape, seed=seed).astype(wide)).sum()
    return total


def in_float64(function, *arguments, **arrays):
    """Calls a function with its floating-point arguments widened, and returns NumPy arrays."""
    with jax.enable_x64(True):
        widened = jax.tree.map(lambda leaf: np.asarray(leaf).astype(np.float64), arguments)
        return jax.tree.map(np.asarray, function(*widened, **arrays))


class MinimalCell(jrnn.GatedCell):
    """No decorator, and nothing but the gates."""

    num_gates = 2

    def gates(self, unit_params, state, from_input, from_hidden):
        z = jax.nn.sigmoid(from_input[0] + from_hidden[0])
        return z * state + (1 - z) * jnp.tanh(from_input[1] + from_hidden[1])

    def in_numpy(self, params, h, x):
        total = x @ params["input_kernel"] + params["bias"] + h @ params["recurrent_kernel"]
        z, n = np.split(total, 2)
        return expit(z) * h + (1 - expit(z)) * np.tanh(n)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TraceState:
    trace: jax.Array
    h: jax.Array


@dataclasses.dataclass(frozen=True)
class TraceCell(jrnn.GatedCell):
    """A field of its own, a unit parameter, and a two-part state that doesn't start at zero."""

    decay: float = 0.5

    num_gates = 2

    def gates(self, unit_params, state, from_input, from_hidden):
        trace = self.decay * state.trace + from_input[0] * jnp.tanh(from_hidden[0])
        h = jnp.tanh(from_input[1] + from_hidden[1] + unit_params["gain"] * trace)
        return TraceState(trace, h)

    def init_unit_params(self, key, dtype):
        return {"gain": jax.random.normal(key, (self.hidden_size,), dtype)}

    def initial_state(self, batch_shape, dtype=jnp.float32):
        shape = (*batch_shape, self.hidden_size)
        ramp = jnp.arange(self.hidden_size, dtype=dtype) / 8
        return TraceState(jnp.broadcast_to(ramp, shape), jnp.full(shape, 0.25, dtype))

    def in_numpy(self, params, state, x):
        x_trace, x_h = np.split(x @ params["input_kernel"] + params["bias"], 2)
        h_trace, h_h = np.split(state.h @ params["recurrent_kernel"], 2)
        trace = self.decay * state.trace + x_trace * np.tanh(h_trace)
        return TraceState(trace, np.tanh(x_h + h_h + params["gain"] * trace))


class DirectionCell(jrnn.Cell):
    """A plain class with no `dtype` options, whose step is undefined at x = 0."""

    def __init__(self, size, leak=0.5):
        self.size, self.leak = size, leak

    @property
    def output_size(self):
        return self.size

    def init(self, key, input_size):
        return {"kernel": jax.random.normal(key, (input_size, self.output_size))}

    def initial_state(self, batch_shape):
        return jnp.ones((*batch_shape, self.output_size))

    def step(self, params, state, x):
        x = x.astype(state.dtype)
        state = (
            self.leak * state + (x / jnp.linalg.norm(x, axis=-1, keepdims=True)) @ params["kernel"]
        )
        return state, state

    def in_numpy(self, params, state, x):
        return self.leak * state + (x / np.linalg.norm(x)) @ params["kernel"]


@dataclasses.dataclass(frozen=True)
class Adder(jrnn.Cell):
    """Its output is x `[B, 3]` plus whichever inputs it was given."""

    output_size = 3

    def init(self, key, input_size):
        return {}

    def initial_state(self, batch_shape):
        return ()

    def step(self, params, state, x, extras=0, *, context=0):
        return state, x + extras + context


class ContextAdder(Adder):
    def step(self, params, state, x, *, context=0, **others):
        assert set(others) <= {"dtype"}
        return state, x + context
