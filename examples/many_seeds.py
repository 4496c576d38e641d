"""Trains a recurrent agent in a T-maze from many seeds at once, and plots the learning curves.

A sign at the start of a corridor says which way to turn at its end (Bakker, 2002), so an agent
without memory can only guess. `train` is written for one seed, and `jax.vmap` runs them all: each
has its own weights, optimizer and mazes. The agent acts a step at a time with `cell.step`, and
learns from whole rollouts with `jrnn.run`, whose `resets` keep the episodes apart.

    python examples/many_seeds.py
"""

import argparse
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jrnn

MAZES, STEPS, DISCOUNT = 16, 32, 0.9
LEFT, RIGHT, FORWARD = ACTIONS = range(3)
CELL = jrnn.GRUCell(16)
OPTIMIZER = optax.adam(2e-2)


class Rollout(NamedTuple):
    """What happened in each maze at each step: `[T, B, ...]`."""

    observations: jax.Array
    resets: jax.Array
    actions: jax.Array
    rewards: jax.Array
    done: jax.Array


def observe(position, sign, length):
    """One of four sights: either sign, the corridor or the junction."""
    sight = jnp.where(position == 0, sign, jnp.where(position < length, 2, 3))
    return jax.nn.one_hot(sight, 4)


def collect(params, key, length, forgets):
    """Acts for `STEPS` steps. A turn at the junction ends an episode, and the next one begins."""

    def act(carry, key):
        state, position, sign, is_new = carry
        sign_key, action_key = jax.random.split(key)
        sign = jnp.where(is_new, jax.random.randint(sign_key, (MAZES,), LEFT, RIGHT + 1), sign)
        observation, reset = observe(position, sign, length), is_new | forgets
        state = jnp.where(reset[:, None], CELL.initial_state((MAZES,)), state)
        state, y = CELL.step(params["cell"], state, observation)
        action = jax.random.categorical(action_key, y @ params["policy"])

        done = (position == length) & (action != FORWARD)
        reward = (done & (action == sign)).astype(jnp.float32)
        position = jnp.where(done, 0, jnp.minimum(position + (action == FORWARD), length))
        return (state, position, sign, done), Rollout(observation, reset, action, reward, done)

    zeros = jnp.zeros(MAZES, jnp.int32)
    start = CELL.initial_state((MAZES,)), zeros, zeros, jnp.ones(MAZES, bool)
    return jax.lax.scan(act, start, jax.random.split(key, STEPS))[1]


def loss(params, rollout):
    """An advantage actor-critic, on discounted returns that start from the last step's value."""
    observations, resets, actions, rewards, done = rollout
    _, ys = jrnn.run(CELL, params["cell"], observations, resets=resets, time_major=True)
    log_policy, values = jax.nn.log_softmax(ys @ params["policy"]), ys @ params["value"]

    def discount(later, step):
        reward, done = step
        total = reward + DISCOUNT * jnp.where(done, 0, later)
        return total, total

    last_value = jax.lax.stop_gradient(values[-1])
    _, returns = jax.lax.scan(discount, last_value, (rewards[:-1], done[:-1]), reverse=True)
    advantages = returns - values[:-1]
    chosen = jnp.take_along_axis(log_policy, actions[..., None], axis=-1)[:-1, :, 0]
    entropy = -(jnp.exp(log_policy) * log_policy).sum(axis=-1)
    actor = -(chosen * jax.lax.stop_gradient(advantages)).mean()
    return actor + 0.5 * (advantages**2).mean() - 0.01 * entropy.mean()


def train(key, forgets, *, length, updates):
    """One seed's share of correct turns at each update. If it `forgets`, each step is a reset."""
    init_key, key = jax.random.split(key)
    params = {
        "cell": CELL.init(init_key, 4),
        "policy": jnp.zeros((CELL.output_size, len(ACTIONS))),
        "value": jnp.zeros(CELL.output_size),
    }

    def update(carry, key):
        params, optimizer_state = carry
        rollout = collect(params, key, length, forgets)
        changes, optimizer_state = OPTIMIZER.update(
            jax.grad(loss)(params, rollout), optimizer_state
        )
        success = rollout.rewards.sum() / jnp.maximum(rollout.done.sum(), 1)
        return (optax.apply_updates(params, changes), optimizer_state), success

    return jax.lax.scan(update, (params, OPTIMIZER.init(params)), jax.random.split(key, updates))[1]


def plot(curves, title, path):
    """Draws every seed thinly, and their median boldly."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, success), color in zip(curves.items(), ("tab:blue", "tab:orange"), strict=True):
        axes.plot(100 * success.T, color=color, linewidth=0.6, alpha=0.25)
        axes.plot(100 * np.median(success, axis=0), color=color, linewidth=2, label=name, zorder=3)
    axes.set(title=title, xlabel="update", ylabel="correct turns, %", ylim=(0, 103))
    axes.legend(loc="lower right", title="median of the seeds")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--length", type=int, default=6, help="of the corridor")
    parser.add_argument("--plot", type=Path, default="runs/many_seeds.png")
    arguments = parser.parse_args(argv)
    if min(arguments.seeds, arguments.updates, arguments.length) < 1 or arguments.length >= STEPS:
        parser.error(
            f"--seeds, --updates and --length must be positive, and --length below {STEPS}"
        )

    # Each seed is trained twice, with its memory and without.
    keys = jnp.tile(jax.random.split(jax.random.key(0), arguments.seeds), 2)
    forgets = jnp.repeat(jnp.array([False, True]), arguments.seeds)
    train_all = jax.vmap(
        functools.partial(train, length=arguments.length, updates=arguments.updates)
    )
    success = np.asarray(jax.jit(train_all)(keys, forgets))

    curves = dict(zip(("with memory", "without memory"), np.split(success, 2), strict=True))
    for name, curve in curves.items():
        print(f"accuracy {name}: {np.median(curve[:, -10:].mean(axis=1)):.1%}")
    title = f"A GRU agent in a T-maze of length {arguments.length}, from {arguments.seeds} seeds"
    plot(curves, title, arguments.plot)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
