"""Runs a case on the kernels, and compares its values and gradients with a plain `lax.scan`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jrnn
from jrnn._self_check._cases import Case
from jrnn._self_check._errors import TOLERANCES, worst_error
from pallas_kernels import current_target
from pallas_kernels.recurrence.planner import fastest, use_planner
from pallas_kernels.recurrence.planning.problem import Problem
from pallas_kernels.recurrence.schedules import SCHEDULES, Schedule

Arguments = dict[str, Any]


class Comparison(NamedTuple):
    """The error of each array by its name, what is allowed, and the schedules that ran."""

    errors: dict[str, float]
    tolerance: float
    schedules: set[str]

    @property
    def mismatches(self) -> dict[str, float]:
        return {name: error for name, error in self.errors.items() if error > self.tolerance}


def kernel_type(name: str) -> str:
    """The type of that name, or float16 in place of bfloat16 on a GPU whose kernels lack that."""
    return "float16" if name == "bfloat16" and not current_target().multiplies(name) else name


def compare(case: Case) -> Comparison:
    """Checks inference and training. The kernels get NaN in the padding, and the oracle doesn't."""
    with jax.enable_x64(case.products == "float64"):
        return _compare(case)


def _compare(case: Case) -> Comparison:
    case = dataclasses.replace(case, products=kernel_type(case.products))
    arguments, taken = case.arguments(), set()

    def planner(problem: Problem) -> Schedule:
        [kind] = [each for each in SCHEDULES if each.name == case.schedule]
        tilings = sorted(kind.candidates(problem), key=lambda each: each.nanoseconds())[:20]
        schedule = tilings[case.seed % len(tilings)] if tilings else fastest(problem)
        taken.add(schedule.name)
        return schedule

    def on_kernel(arguments: Arguments) -> Any:
        options: Any = {"reverse": case.reverse, "checkpoint_every": case.checkpoint_every}
        return jrnn.run(
            case.layer, **arguments, **options, dtype=case.dtype, implementation="pallas"
        )

    with jax.default_matmul_precision("highest"):
        oracle = functools.partial(_with_gradients, case, functools.partial(_on_scan, case))
        values, gradients = jax.jit(oracle)(arguments)

    real = _real_steps(arguments)[..., None]
    arguments |= {n: np.where(real, arguments[n], np.nan) for n in {"xs", "extras"} & {*arguments}}
    precision = jax.default_matmul_precision("highest" if case.products == "exact" else None)
    with use_planner(planner), precision:
        inferred = jax.jit(on_kernel)(arguments)
        trained, found = jax.jit(functools.partial(_with_gradients, case, on_kernel))(arguments)

    # A gradient may be finite where scan's isn't. A small one may be the sum of large terms.
    found = jax.tree.map(lambda a, b: np.where(np.isfinite(b), a, b), found, gradients)
    entries = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradients)])
    usual = np.sqrt(np.mean(np.nan_to_num(entries, posinf=0, neginf=0).astype(float) ** 2))
    errors = {
        "inference": jax.tree.map(functools.partial(worst_error, least_size=0.1), inferred, values),
        "training": jax.tree.map(functools.partial(worst_error, least_size=0.1), trained, values),
        "gradient": jax.tree.map(lambda a, b: worst_error(a, b, usual + 1e-6), found, gradients),
    }
    named = {jax.tree_util.keystr(path): error for path, error in jax.tree.leaves_with_path(errors)}
    return Comparison(named, TOLERANCES[case.products], taken)


def _with_gradients(case: Case, run: Callable[..., Any], arguments: Arguments) -> Any:
    """The results, and the gradients of a random sum of them, which may leave the last one out."""
    leaves, tree = jax.tree.flatten(arguments)
    floats = {index: leaf for index, leaf in enumerate(leaves) if leaf.dtype == case.wide_type}

    def loss(floats: dict[int, jax.Array]) -> tuple[jax.Array, Any]:
        results = run(jax.tree.unflatten(tree, [floats.get(*each) for each in enumerate(leaves)]))
        terms = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]
        random, total = np.random.default_rng(case.seed), jnp.float32(0)
        for term in terms[:-1] if random.random() < 0.25 else terms:
            factors = random.normal(size=term.shape).astype(case.wide_type)
            total += jnp.sum(term.astype(case.wide_type) * factors)
        return total, results

    gradients, results = jax.grad(loss, has_aux=True)(floats)
    return results, jax.tree.unflatten(tree, [gradients.get(index) for index in range(len(leaves))])


def _real_steps(arguments: Arguments) -> Any:
    batch, steps = arguments["xs"].shape[:2]
    if "lengths" in arguments:
        return np.arange(steps, dtype=np.int32)[None] < arguments["lengths"][:, None]
    return arguments.get("mask", np.ones((batch, steps), bool))


def _on_scan(case: Case, arguments: Arguments) -> Any:
    """The oracle, in float32 or float64. Of jrnn it uses only the cell's own step."""
    if not case.both_ways:
        return _one_way(case.cell, arguments, case.reverse)
    own = {"params", "state", "reset_state"} & {*arguments}
    (first, forward), (second, backward) = (
        _one_way(case.cell, arguments | {name: arguments[name][side] for name in own}, reverse)
        for side, reverse in enumerate([case.reverse, not case.reverse])
    )
    return (first, second), jax.tree.map(lambda *ys: jnp.concatenate(ys, -1), forward, backward)


def _one_way(cell: Any, arguments: Arguments, reverse: bool) -> Any:
    def where(rows: jax.Array, chosen: Any, other: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(rows[:, None], a, b), chosen, other)

    def cross(boundary: jax.Array | None, state: Any) -> Any:
        return state if boundary is None else where(boundary, arguments["reset_state"], state)

    def step(state: Any, inputs: Any) -> Any:
        x, extras, real, boundary = inputs
        state = state if reverse else cross(boundary, state)
        keywords = {} if extras is None else {"extras": extras, "context": arguments["context"]}
        new, y = cell.step(arguments["params"], state, x, dtype=x.dtype, **keywords)
        new, y = where(real, (new, y), (state, jax.tree.map(jnp.zeros_like, y)))
        return cross(boundary, new) if reverse else new, y

    def swap(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), tree)

    xs = arguments["xs"], arguments.get("extras"), _real_steps(arguments), arguments.get("resets")
    state, ys = jax.lax.scan(step, arguments["state"], swap(xs), reverse=reverse)
    return state, swap(ys)
