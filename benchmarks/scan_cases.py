"""Loops and whole programs as their users write them, for scans.py.

A loop gives `(params, xs, run)`, and `run(scan, params, xs)` takes a function like `lax.scan`. A
program gives `(params, xs, apply)`, and its scans are inside another library.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from harness import normal
from jax.nn import relu, sigmoid, softplus


def weights(shape, seed):
    return normal(shape, seed) * shape[-2] ** -0.5


def initial(init, *arguments):
    """Weights in the shapes that `init` gives, without compiling it."""
    shapes = jax.eval_shape(init, jax.random.key(0), *arguments)
    return jax.tree.map(lambda x: normal(x.shape, x.size) / 16, shapes)


# Everyday loops


def flax_lstm():
    """Flax's own cell, closed over its variables."""
    cell, xs = nn.OptimizedLSTMCell(256), normal((512, 32, 256), 0)

    def run(scan, params, xs):
        return scan(lambda c, x: cell.apply(params, c, x), (jnp.zeros_like(xs[0]),) * 2, xs)[1]

    return initial(cell.init, (xs[0], xs[0]), xs[0]), xs, run


def agent():
    """A GRU that is reset where an episode ended."""
    cell, xs, done = nn.GRUCell(128), normal((128, 64, 128), 0), normal((128, 64), 1) > 1.5

    def run(scan, params, xs):
        def step(h, x):
            return cell.apply(params, jnp.where(x[1][:, None], 0, h), x[0])

        return scan(step, jnp.zeros_like(xs[0]), (xs, done))[1]

    return initial(cell.init, xs[0], xs[0]), xs, run


def advantages():
    """Generalised advantage estimation: two numbers an environment, last step first."""
    shape = 512, 1024
    going = normal(shape, 2) < 2

    def run(scan, gamma, xs):
        def step(carry, x):
            (total, later), (reward, value, on) = carry, x
            total = reward + gamma * later * on - value + gamma * 0.95 * on * total
            return (total, value), total

        return scan(step, (jnp.zeros(shape[1]),) * 2, (*xs, going), reverse=True)[1]

    return jnp.float32(0.99), (normal(shape, 0), normal(shape, 1)), run


def biquad():
    """A second-order filter with learned coefficients, written for one signal and mapped."""

    def run(scan, params, xs):
        b, a = params

        def step(z, x):
            y = b[0] * x + z[0]
            return jnp.stack([b[1] * x - a[0] * y + z[1], b[2] * x - a[1] * y]), y

        return jax.vmap(lambda signal: scan(step, jnp.zeros(2), signal)[1])(xs)

    return (jnp.array([0.2, 0.4, 0.2]), jnp.array([-0.6, 0.3])), normal((16, 16384), 0), run


def buckets():
    """A rainfall model of three stores, with its parameters for each basin."""
    steps, basins = 730, 1600

    def run(scan, params, xs):
        melt, shape, drain = softplus(params[0]), 1 + softplus(params[1]), sigmoid(params[2])

        def step(carry, x):
            (snow, soil, ground), (rain, heat) = carry, x
            snow = snow + jnp.where(heat < 0, rain, 0)
            water = jnp.minimum(snow, melt * relu(heat))
            supply = water + jnp.where(heat < 0, 0, rain)
            seep = supply * jnp.clip(soil / 20, 1e-3, 1) ** shape
            flow = drain * (ground + seep)
            return (snow - water, 0.98 * (soil + supply - seep), ground + seep - flow), flow

        return scan(step, (jnp.ones(basins),) * 3, xs)[1]

    weather = normal((steps, basins), 1).clip(0), normal((steps, basins), 2)
    return normal((3, basins), 0), weather, run


def neural_ode():
    """Midpoint steps through a small network. There is no `xs`, only a length."""

    def run(scan, params, start):
        def field(y):
            return jnp.tanh(jnp.tanh(y @ params[0]) @ params[1]) @ params[2]

        return scan(lambda y, _: (y + 0.02 * field(y + 0.01 * field(y)),) * 2, start, length=200)[1]

    params = [weights(shape, 0) for shape in [(3, 64), (64, 64), (64, 3)]]
    return params, normal((256, 3), 3), run


# Loops from other fields, at sizes that the kernels weren't tuned for


def _elman(steps, *shape):
    def run(scan, matrix, xs):
        return scan(lambda h, x: (jnp.tanh(h @ matrix + x),) * 2, jnp.zeros(shape), xs)[1]

    return weights((shape[-1], shape[-1]), 0) / 2, normal((steps, *shape), 1), run


def eight_steps():
    return _elman(8, 32, 64)


def eight_wide_steps():
    return _elman(8, 256, 1024)


def many_rows():
    return _elman(20, 100_000, 16)


def volatility():
    """The variances of a GARCH model, for one long series."""

    def run(scan, params, xs):
        def step(variance, x):
            variance = params[0] + params[1] * x * x + params[2] * variance
            return variance, jnp.log(variance) + x * x / variance

        return scan(step, 1.0, xs)[1]

    return jnp.array([0.1, 0.1, 0.8]), normal((100_000,), 0), run


def epidemic():
    """Susceptible, infected and recovered, with rates for each of many regions."""

    def run(scan, rates, start):
        def step(carry, _):
            s, i, r = carry.T
            sick, well = sigmoid(rates[0]) * s * i, sigmoid(rates[1] - 2) * i
            return jnp.stack([s - sick, i + sick - well, r + well], -1), i

        return scan(step, jax.nn.softmax(start), length=365)[1]

    return normal((2, 100_000), 0), normal((100_000, 3), 1), run


def heat():
    """Diffusion along one ring, of which only the end is kept."""

    def run(scan, rate, start):
        def step(u, _):
            return u + rate * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)), None

        return scan(step, start, length=1000)[0]

    return jnp.float32(0.2), normal((1024,), 0), run


def wide_elementwise():
    """A running average of large arrays."""

    def run(scan, rate, xs):
        return scan(lambda mean, x: (mean + rate * (x - mean), None), xs[0], xs)[0]

    return jnp.float32(0.1), normal((32, 1024, 1024), 0), run


def descent():
    """Gradient descent on one small logistic regression, as meta-learning unrolls it."""

    def run(scan, start, data):
        gradient = jax.grad(lambda w: softplus(data @ w).mean())
        return scan(lambda w, _: (w - 0.1 * gradient(w), None), start, length=100)[0]

    return normal((50,), 0), normal((500, 50), 1), run


def batch_norm():
    """A step whose rows mix."""

    def run(scan, matrix, xs):
        def step(h, x):
            z = h @ matrix + x
            return (jnp.tanh((z - z.mean(0)) * jax.lax.rsqrt(z.var(0) + 1e-3)),) * 2

        return scan(step, xs[0], xs)[1]

    return weights((128, 128), 0) / 2, normal((100, 8, 128), 1), run


def attention():
    """A decoder that attends to its source."""

    def run(scan, matrix, xs):
        targets, source = xs

        def step(h, x):
            scores = jax.nn.softmax(jnp.einsum("bh,bsh->bs", h, source))
            return (jnp.tanh(jnp.einsum("bs,bsh->bh", scores, source) @ matrix + x),) * 2

        return scan(step, targets[0], targets)[1]

    xs = normal((100, 8, 128), 1), normal((8, 50, 128), 2) / 4
    return weights((128, 128), 0), xs, run


# Whole programs


def linen_tagger():
    """Flax's own bidirectional LSTM, two deep, on rows of unequal length."""

    class Tagger(nn.Module):
        @nn.compact
        def __call__(self, xs):
            for _ in range(2):
                both = nn.Bidirectional(*(nn.RNN(nn.OptimizedLSTMCell(256)) for _ in range(2)))
                xs = both(xs, seq_lengths=200 - jnp.arange(32))
            return nn.Dense(40)(xs)

    xs = normal((32, 200, 128), 0)
    return initial(Tagger().init, xs), xs, Tagger().apply


def linen_agent():
    """A policy under `nn.scan`, trained for several seeds at once."""

    class Memory(nn.Module):
        @nn.compact
        def __call__(self, h, x):
            return nn.GRUCell(128)(jnp.where(x[1][:, None], jnp.zeros_like(h), h), x[0])

    policy = nn.scan(Memory, variable_broadcast="params", split_rngs={"params": False})()
    xs, done, h = normal((8, 128, 32, 128), 0), normal((128, 32), 1) > 1.5, jnp.zeros((32, 128))
    params = initial(lambda key: jax.vmap(lambda x: policy.init(key, h, (x, done)))(xs))
    return params, xs, jax.vmap(lambda params, x: policy.apply(params, h, (x, done))[1])


def nnx_forecaster():
    model = nnx.RNN(nnx.LSTMCell(32, 128, rngs=nnx.Rngs(0)))
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def apply(params, xs):
        return nnx.merge(graph, params, rest, copy=True)(xs)[:, -1]

    return params, normal((256, 365, 32), 0), apply


def equinox_classifier():
    """A GRU written for one sequence, and mapped."""
    import equinox

    def one(cell, xs):
        return jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(96), xs)[0]

    cell = equinox.nn.GRUCell(16, 96, key=jax.random.key(0))
    return cell, normal((64, 400, 16), 1), jax.vmap(one, (None, 0))


EVERYDAY = [flax_lstm, agent, advantages, biquad, buckets, neural_ode]
OTHERS = [eight_steps, eight_wide_steps, many_rows, volatility, epidemic]
OTHERS += [heat, wide_elementwise, descent, batch_norm, attention]
PROGRAMS = [linen_tagger, linen_agent, nnx_forecaster, equinox_classifier]
FORWARD_ONLY = [advantages]
