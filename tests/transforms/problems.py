"""What the transforms are tried on: functions from weights and a batch to one loss a row."""

import dataclasses
import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jrnn

B, T, D, H, V, N = 8, 4, 3, 6, 5, 2
COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-[a-z]+)(?:-start)?\("
)


def normal_like(shapes, seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda x: random.normal(0, 0.5, x.shape).astype(np.float32), shapes)


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    losses: Callable  # (implementation, weights, xs, extras) -> [B]
    weights: object
    xs: np.ndarray
    extras: object  # not differentiable; every leaf is [B, ...]

    def plain(self, weights=None, scale=None):
        """On scan, the losses and the gradients of `sum(scale * losses)` for weights and xs."""
        weights = self.weights if weights is None else weights
        return self._plain(weights, np.ones(B, np.float32) if scale is None else scale)

    @functools.cached_property
    def _plain(self):
        @jax.jit
        def plain(weights, scale):
            function = functools.partial(self.losses, "scan", extras=self.extras)
            losses, pull_back = jax.vjp(function, weights, self.xs)
            return losses, pull_back(scale)

        # Compiled ahead, so that no context that a test enters has it compiled again.
        with jax.default_matmul_precision("highest"):
            return plain.lower(self.weights, np.ones(B, np.float32)).compile()

    @functools.cached_property
    def direction(self):
        return normal_like(self.weights, seed=3)

    @functools.cached_property
    def curvature(self):
        """On scan, the Hessian of the total loss times `direction`."""
        gradient = jax.grad(lambda w: self.losses("scan", w, self.xs, self.extras).sum())
        product = jax.jit(lambda w: jax.jvp(gradient, (w,), (self.direction,))[1])
        with jax.default_matmul_precision("highest"):
            return product(self.weights)


def run_losses(cell, implementation, weights, xs, extras):
    state, ys = jrnn.run(cell, weights, xs, **extras, implementation=implementation)
    return jnp.sin(ys).sum((1, 2)) + sum((part**2).sum(1) for part in jax.tree.leaves(state))


def scan_losses(implementation, weights, xs, extras):
    """Beside its rows, the step has a count and a float that they share, and a row constant."""
    lengths = extras["lengths"]

    def step(carry, x):
        h, count, scale = carry
        new = jnp.tanh(x @ weights["input"] + scale * h @ weights["recurrent"])
        h = jnp.where((count < lengths)[:, None], new, h)
        return (h, count + 1, jnp.sin(scale * weights["rate"])), h

    start = jnp.tanh(xs[:, 0] @ weights["input"]), 0, jnp.cos(weights["rate"])
    scan = jax.lax.scan
    if implementation != "scan":
        scan = functools.partial(jrnn.scan, implementation=implementation)
    (h, _, scale), ys = scan(step, start, xs.swapaxes(0, 1))
    return jnp.sin(ys).sum((0, 2)) + (h**2).sum(1) + scale


def fuse_losses(implementation, weights, xs, extras):
    losses = functools.partial(scan_losses, "scan")
    return jrnn.fuse(jax.jit(losses), implementation=implementation)(weights, xs, extras)


def ctc_losses(implementation, weights, xs, extras):
    logits = xs * weights["scale"][None, None] + weights["shift"][None, None]
    return jrnn.ctc_loss(logits, **extras, implementation=implementation)


@functools.cache
def problem(name):
    lengths = np.array([4, 3, 4, 0, 2, 4, 1, 3], np.int32)
    if name == "run":
        # A simulated kernel takes the longer, the more gates it has.
        cell = (jrnn.LSTMCell if jax.default_backend() == "gpu" else jrnn.ElmanCell)(H)
        losses, xs = functools.partial(run_losses, cell), np.empty((B, T, D))
        weights = jax.eval_shape(lambda: cell.init(jax.random.key(0), D))
        extras = {"lengths": lengths, "resets": np.arange(B * T).reshape(B, T) % 7 == 2}
    elif name in ("scan", "fuse"):
        losses, xs = scan_losses if name == "scan" else fuse_losses, np.empty((B, T, D))
        weights = {"input": np.empty((D, H)), "recurrent": np.empty((H, H)), "rate": np.empty(())}
        extras = {"lengths": lengths}
    else:
        losses, xs = ctc_losses, np.empty((B, T, V))
        weights = {"scale": np.empty(V), "shift": np.empty(V)}
        labels = (np.arange(B * N, dtype=np.int32).reshape(B, N) ** 2) % (V - 1) + 1
        extras = {"labels": labels, "logit_lengths": lengths, "label_lengths": (lengths + 1) // 2}
    return Problem(losses, normal_like(weights, seed=1), normal_like(xs, seed=2), extras)


def assert_only_sums_weights(program, weights):
    """The program's only collectives are all-reduces, of no more numbers than the weights hold."""
    moved = 0
    for types, kind in COLLECTIVE.findall(program):
        assert kind == "all-reduce", f"{kind} of {types}"
        for shape in re.findall(r"\[([\d,]*)\]", types):
            moved += np.prod([int(size) for size in shape.split(",") if size], dtype=int)
    assert moved <= sum(leaf.size for leaf in jax.tree.leaves(weights))
