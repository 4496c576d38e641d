"""`jrnn.run` of any cell as a Python loop in float64, which JAX can differentiate.

It calls `cell.step` on one row and one real step at a time, so it has no masking to get wrong.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.recurrence.helpers import weighted_sum


def run(
    cell, params, xs, state, *, mask=None, resets=None, reset_state=None, reverse=False, **inputs
):
    """Takes `xs [B, T, D]` with some real step. `inputs` are `extras` and `context`."""
    batch, steps, _ = xs.shape
    reset_state = (
        cell.initial_state((batch,), dtype=xs.dtype) if reset_state is None else reset_state
    )
    step = jax.jit(cell.step)
    finals, outputs = [], {}
    for row in range(batch):
        own, fresh, given = _row((state, reset_state, inputs), row)
        for t in reversed(range(steps)) if reverse else range(steps):
            boundary = resets is not None and resets[row, t]
            own = fresh if boundary and not reverse else own
            if mask is None or mask[row, t]:
                now = {"extras": _step(given["extras"], t)} if "extras" in given else {}
                own, outputs[row, t] = step(params, own, _step(_row(xs, row), t), **given | now)
            own = fresh if boundary and reverse else own
        finals.append(own)
    zeros = jax.tree.map(jnp.zeros_like, next(iter(outputs.values())))
    ys = _join([outputs.get(index, zeros) for index in np.ndindex(batch, steps)])
    return _join(finals), jax.tree.map(lambda y: y.reshape(batch, steps, *y.shape[1:]), ys)


@jax.jit
def _row(tree, row):
    return jax.tree.map(lambda leaf: leaf[row][None], tree)


@jax.jit
def _step(tree, t):
    return jax.tree.map(lambda leaf: leaf[:, t], tree)


@jax.jit
def _join(trees):
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def _is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def with_gradients(function, arguments):
    """`function(**arguments)`, and a gradient for each float array among the arguments, by path."""
    leaves, tree = jax.tree.flatten_with_path(arguments)
    named = {jax.tree_util.keystr(path): leaf for path, leaf in leaves}

    def loss(floats):
        result = function(**tree.unflatten((named | floats).values()))
        return weighted_sum(list(filter(_is_float, jax.tree.leaves(result)))), result

    floats = {name: leaf for name, leaf in named.items() if _is_float(leaf)}
    return jax.grad(loss, has_aux=True)(floats)[::-1]


def truth(cell, arguments, *, reverse=False):
    """`with_gradients` of the loop, in float64."""
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda a: np.asarray(a, float) if _is_float(a) else a, arguments)
        result = with_gradients(functools.partial(run, cell, reverse=reverse), wide)
        return jax.tree.map(np.asarray, result)
