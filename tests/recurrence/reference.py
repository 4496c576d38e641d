"""`jrnn.run` as plain NumPy loops in float64: one row and one step at a time, with no masking."""

import dataclasses

import jax
import numpy as np
from scipy.signal import cont2discrete
from scipy.special import expit as sigmoid

import jrnn


def run(layer, params, xs, state=None, *, lengths=None, mask=None, resets=None, reverse=False):
    """Takes `xs [B, T, D]` with B >= 1."""
    batch, steps, _ = xs.shape
    state = layer.initial_state((batch,)) if state is None else state
    params, xs, state = jax.tree.map(lambda leaf: np.asarray(leaf, float), (params, xs, state))
    rows = []
    for row in range(batch):
        length = steps if lengths is None else lengths[row]
        real = {t for t in range(length) if mask is None or mask[row, t]}
        boundaries = {t for t in range(length) if resets is not None and resets[row, t]}
        start = jax.tree.map(lambda leaf, row=row: leaf[row], state)
        rows.append(_run_row(layer, params, xs[row], start, real, boundaries, reverse))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def _run_row(layer, params, xs, state, real, boundaries, reverse):
    if isinstance(layer, jrnn.Stack):
        states = []
        for part, own_params, start in zip(layer.layers, params, state, strict=True):
            end, xs = _run_row(part, own_params, xs, start, real, boundaries, reverse)
            states.append(end)
        return tuple(states), xs
    if isinstance(layer, jrnn.Bidirectional):
        second = layer.backward or layer.cell
        one, a = _run_row(layer.cell, params[0], xs, state[0], real, boundaries, reverse)
        two, b = _run_row(second, params[1], xs, state[1], real, boundaries, not reverse)
        if layer.merge == "concat":
            return (one, two), np.hstack([a, b])
        return (one, two), {"sum": a + b, "mean": (a + b) / 2, "mul": a * b}[layer.merge]

    fresh = jax.tree.map(lambda leaf: np.asarray(leaf, float), layer.initial_state(()))
    ys = np.zeros((len(xs), layer.output_size))
    for t in reversed(range(len(xs))) if reverse else range(len(xs)):
        if t in boundaries and not reverse:
            state = fresh
        if t in real:
            state = step(layer, params, state, xs[t])
            ys[t] = getattr(state, "h", state)
        if t in boundaries and reverse:
            state = fresh
    return state, ys


def step(cell, params, state, x):
    """The new state of one row."""
    equations = {
        jrnn.LSTMCell: _lstm,
        jrnn.GRUCell: _gru,
        jrnn.ElmanCell: _elman,
        jrnn.LMUCell: _lmu,
        jrnn.MinGRUCell: _min_gru,
    }
    if type(cell) in equations:
        return equations[type(cell)](cell, params, state, x)
    return cell.in_numpy(params, state, x)


def _normal(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


def _lstm(cell, p, state, x):
    from_input, from_hidden = x @ p["input_kernel"], state.h @ p["recurrent_kernel"]
    if cell.layer_norm:
        from_input = _normal(from_input) * p["input_scale"]
        from_hidden = _normal(from_hidden) * p["recurrent_scale"]
    i, f, g, o = np.split(from_input + from_hidden + p.get("bias", 0), 4)
    i = sigmoid(i + p.get("input_peephole", 0) * state.c)
    f = sigmoid(f + p.get("forget_peephole", 0) * state.c + cell.forget_bias)
    limit = cell.cell_clip or np.inf
    c = np.clip(f * state.c + i * np.tanh(g), -limit, limit)
    o = sigmoid(o + p.get("output_peephole", 0) * c)
    h = o * np.tanh(_normal(c) * p["cell_scale"] + p["cell_offset"] if cell.layer_norm else c)
    return dataclasses.replace(
        state, c=c, h=h @ p["projection_kernel"] if cell.projection_size else h
    )


def _gru(cell, p, h, x):
    def products(vector, side):
        parts = np.split(vector @ p[f"{side}_kernel"], [2 * cell.hidden_size])
        if cell.layer_norm:
            return np.split(np.concatenate([*map(_normal, parts)]) * p[f"{side}_scale"], 3)
        return np.split(np.concatenate(parts), 3)

    x_r, x_z, x_n = products(x, "input")
    h_r, h_z, h_n = products(h, "recurrent")
    b_r, b_z, b_n = np.split(p["bias"], 3) if cell.use_bias else (0, 0, 0)
    r, z = sigmoid(x_r + h_r + b_r), sigmoid(x_z + h_z + b_z)
    if cell.reset_after:
        n = np.tanh(x_n + b_n + r * (h_n + p.get("candidate_bias", 0)))
    else:
        n = np.tanh(x_n + b_n + products(r * h, "recurrent")[2])
    return z * h + (1 - z) * n


def _elman(cell, p, h, x):
    activation = {"tanh": np.tanh, "relu": lambda a: np.maximum(a, 0)}[cell.activation.__name__]
    return activation(x @ p["input_kernel"] + h @ p["recurrent_kernel"] + p.get("bias", 0))


def _min_gru(cell, p, h, x):
    z, n = np.split(x @ p["input_kernel"] + p["bias"], 2)
    return h + sigmoid(z) * (n - h)


def _lmu(cell, p, state, x):
    orders = range(cell.order)
    a = [[(2 * i + 1) * (-1 if i < j else (-1) ** (i - j + 1)) for j in orders] for i in orders]
    b = [[(2 * i + 1) * (-1) ** i] for i in orders]
    system = (np.divide(a, cell.theta), np.divide(b, cell.theta), np.ones((1, cell.order)), [[0]])
    a, b, *_ = cont2discrete(system, dt=1.0, method="zoh")
    u = x @ p["input_encoder"] + state.h @ p["hidden_encoder"] + state.memory @ p["memory_encoder"]
    memories = np.split(state.memory, cell.memory_size)
    m = np.concatenate([a @ old + b[:, 0] * value for old, value in zip(memories, u, strict=True)])
    drive = x @ p["input_kernel"] + state.h @ p["recurrent_kernel"] + m @ p["memory_kernel"]
    return jrnn.LMUState(h=np.tanh(drive + p["bias"]), memory=m)
