"""A small KernelOp in plain JAX, whose every derivative JAX can check by itself."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jrnn._transforms import apply_kernel

matmul = functools.partial(jnp.matmul, precision="highest")


def opaque(function, shared, *rows):
    """Calls `function` on the rows in reverse order, which XLA can't do without moving them."""

    def flip(tree):
        return jax.lax.optimization_barrier(jax.tree.map(lambda leaf: leaf[::-1], tree))

    summed, per_row = function(shared, *flip(rows))
    return summed, flip(per_row)


@dataclasses.dataclass(frozen=True)
class Layer:
    """tanh(x @ w) in the rows that are `on`, and each row's largest unit."""

    def reference(self, shared, rows):
        y = jnp.where(rows["on"][:, None], jnp.tanh(matmul(rows["x"], shared["w"])), 0)
        return {"y": y, "largest": jnp.argmax(y, axis=1)}

    def value(self, shared, rows):
        return opaque(lambda *inputs: (None, self.reference(*inputs)), shared, rows)[1]

    def forward(self, shared, rows):
        out = self.value(shared, rows)
        return out, jnp.where(rows["on"][:, None], 1 - out["y"] ** 2, 0)

    def backward(self, shared, rows, slope, d_out):
        def kernel(shared, x, d_sum):
            return {"w": matmul(x.T, d_sum)}, {"x": matmul(d_sum, shared["w"].T), "on": None}

        return opaque(kernel, shared, rows["x"], slope * d_out["y"])


def layer(w, x, on, implementation="pallas"):
    arguments = {"w": w}, {"x": x, "on": on}
    if implementation == "scan":
        return Layer().reference(*arguments)
    return apply_kernel(Layer(), *arguments)


def total(w, x, on, implementation="pallas"):
    return jnp.sin(layer(w, x, on, implementation)["y"]).sum()
