"""Cells from papers, written as a user would write them, and problems to run them on.

They broadcast and promote as JAX does by default, so trace them inside `default_promotion()`.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jrnn
from tests.recurrence.helpers import normal, random_params, random_state


@dataclasses.dataclass(frozen=True)
class PaperCell(jrnn.Cell):
    """Draws a parameter for each entry of `shapes`, and a zero for each of `state_parts`."""

    size: int

    state_parts = ()  # none stands for a state that is one array

    @property
    def output_size(self):
        return self.size

    def init(self, key, input_size, *, dtype=jnp.float32):
        shapes = self.shapes(input_size, self.size)
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        return {name: jax.random.normal(keys[name], shapes[name], dtype) / 8 for name in shapes}

    def initial_state(self, batch_shape, *, dtype=jnp.float32):
        zeros = jnp.zeros((*batch_shape, self.size), dtype)
        return dict.fromkeys(self.state_parts, zeros) or zeros

    def example_inputs(self, batch, steps):
        """The `extras` and the `context` that the cell needs."""
        return {}


class NormalisedGRU(PaperCell):
    """The GRU of DreamerV3 (Hafner and others, 2023): one product of x and h, then layer norm."""

    def shapes(self, d, h):
        return {"kernel": (d + h, 3 * h), "scale": (3 * h,), "offset": (3 * h,)}

    def step(self, params, h, x):
        total = jnp.concatenate([x, h], axis=-1) @ params["kernel"]
        mean, variance = total.mean(-1, keepdims=True), total.var(-1, keepdims=True)
        total = (total - mean) / jnp.sqrt(variance + 1e-3) * params["scale"] + params["offset"]
        reset, candidate, update = jnp.split(total, 3, axis=-1)
        candidate = jnp.tanh(jax.nn.sigmoid(reset) * candidate)
        update = jax.nn.sigmoid(update - 1)
        h = update * candidate + (1 - update) * h
        return h, h


class ZoneoutLSTM(PaperCell):
    """Units keep their last values where the step's masks say so (Krueger and others, 2017)."""

    state_parts = ("h", "c")

    def shapes(self, d, h):
        return {"input": (d, 4 * h), "recurrent": (h, 4 * h), "bias": (4 * h,)}

    def step(self, params, state, x, *, extras):
        total = x @ params["input"] + state["h"] @ params["recurrent"] + params["bias"]
        i, f, g, o = jnp.split(total, 4, axis=-1)
        c = jax.nn.sigmoid(f) * state["c"] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        state = jax.tree.map(jnp.where, extras, state, {"h": h, "c": c})
        return state, state["h"]

    def example_inputs(self, batch, steps):
        h, c = normal(2, batch, steps, self.size) > 0.5
        return {"extras": {"h": h, "c": c}}


class NoisyCTRNN(PaperCell):
    """A noisy rate network (Yang and others, 2019), with a learned time constant."""

    def shapes(self, d, h):
        return {"input": (d, h), "recurrent": (h, h), "bias": (h,), "log_tau": ()}

    def step(self, params, rate, x, *, extras):
        alpha = 0.2 / jnp.exp(params["log_tau"])
        noise = jax.vmap(lambda key: jax.random.normal(key, (self.size,), jnp.float32))(extras)
        drive = x @ params["input"] + rate @ params["recurrent"] + params["bias"]
        drive += 0.05 * jnp.sqrt(2 / alpha) * noise
        rate = (1 - alpha) * rate + alpha * jax.nn.softplus(drive)
        return rate, rate

    def example_inputs(self, batch, steps):
        return {"extras": jax.random.split(jax.random.key(0), (batch, steps))}


class EntityAwareLSTM(PaperCell):
    """The input gate reads only a row's static attributes (Kratzert and others, 2019)."""

    state_parts = ("h", "c")

    def shapes(self, d, h):
        dynamic = {"input": (d, 3 * h), "recurrent": (h, 3 * h), "bias": (3 * h,)}
        return dynamic | {"static": (7, h), "static_bias": (h,)}

    def step(self, params, state, x, *, context):
        i = jax.nn.sigmoid(context @ params["static"] + params["static_bias"])
        total = x @ params["input"] + state["h"] @ params["recurrent"] + params["bias"]
        f, g, o = jnp.split(total, 3, axis=-1)
        c = jax.nn.sigmoid(f) * state["c"] + i * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return {"h": h, "c": c}, h

    def example_inputs(self, batch, steps):
        return {"context": normal(batch, 7)}


@jax.custom_vjp
def spike(excess):
    """A step function with the surrogate gradient of SuperSpike (Zenke and Ganguli, 2018)."""
    return (excess > 0).astype(excess.dtype)


spike.defvjp(
    lambda excess: (spike(excess), excess),
    lambda excess, cotangent: (cotangent / (1 + 2 * jnp.abs(excess)) ** 2,),
)


class SpikingLayer(PaperCell):
    """Recurrent leaky integrate-and-fire neurons (Neftci and others, 2019), with three outputs.

    Rounding can flip a spike, so float64 judges it only on a small problem.
    """

    state_parts = ("current", "voltage", "spikes")

    def shapes(self, d, h):
        return {"input": (d, h), "recurrent": (h, h), "leak": (h,)}

    def step(self, params, state, x):
        current = 0.8 * state["current"] + x @ params["input"]
        current += state["spikes"] @ params["recurrent"]
        voltage = jax.nn.sigmoid(params["leak"]) * state["voltage"] + current - state["spikes"]
        spikes = spike(voltage - 0.5)
        state = {"current": current, "voltage": voltage, "spikes": spikes}
        return state, {"spikes": spikes, "voltage": voltage, "rate": spikes.mean(-1)}


class MultiplicativeRNN(PaperCell):
    """The input chooses the recurrent matrix, through factors (Sutskever and others, 2011)."""

    def shapes(self, d, h):
        f = h + 3
        factors = {"input_to_f": (d, f), "hidden_to_f": (h, f), "f_to_hidden": (f, h)}
        return factors | {"input": (d, h), "bias": (h,)}

    def step(self, params, h, x):
        factors = (x @ params["input_to_f"]) * (h @ params["hidden_to_f"])
        h = jnp.tanh(factors @ params["f_to_hidden"] + x @ params["input"] + params["bias"])
        return h, h


class IndRNN(PaperCell):
    """Each unit hears only itself (Li and others, 2018)."""

    def shapes(self, d, h):
        return {"input": (d, h), "recurrent": (h,), "bias": (h,)}

    def step(self, params, h, x):
        recurrent = jnp.clip(params["recurrent"], -1, 1)
        h = jax.nn.relu(x @ params["input"] + recurrent * h + params["bias"])
        return h, h


class LowRankCell(PaperCell):
    """The step of the cell in docs/writing-a-cell.md, at rank 2."""

    def shapes(self, d, h):
        return {"input": (d, h), "down": (h, 2), "up": (2, h)}

    def step(self, params, state, x, *, dtype=None):
        h = jnp.tanh(x @ params["input"] + state @ params["down"] @ params["up"])
        return h, h


# Each is made from its number of units.
PAPERS = {
    "normalised-gru": NormalisedGRU,
    "zoneout": ZoneoutLSTM,
    "noisy-ctrnn": NoisyCTRNN,
    "entity-aware-lstm": EntityAwareLSTM,
    "spiking": SpikingLayer,
    "multiplicative": MultiplicativeRNN,
    "indrnn": IndRNN,
    "low-rank": LowRankCell,
}


def random_arguments(cell, batch, steps, input_size, *, ragged=True):
    """Arrays for `jrnn.run`, by keyword. `ragged` adds a mask, resets and a `reset_state`."""
    arguments = {
        "params": random_params(cell, input_size),
        "xs": normal(batch, steps, input_size),
        "state": random_state(cell, (batch,)),
    }
    if isinstance(cell, PaperCell):
        arguments |= cell.example_inputs(batch, steps)
    if ragged:
        mask, resets = np.random.default_rng(0).random((2, batch, steps)) < [[[0.75]], [[0.25]]]
        mask[1:2] = False
        reset_state = random_state(cell, (batch,), seed=2)
        arguments |= {"mask": mask, "resets": resets, "reset_state": reset_state}
    return arguments
