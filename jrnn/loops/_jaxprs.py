"""Replaces the scans of a jaxpr. Nothing else in it is traced again."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jrnn.loops._choice import replacement, takes_in_its_inner_loops
from jrnn.loops._loop import is_jrnns_own

# The primitives whose loops are fused, and the parameters that hold their jaxprs. A function with
# a custom derivative isn't among them, since its rule has loops of its own.
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "cond", "while", "scan", "shard_map"}
_JAXPRS = {"jaxpr", "call_jaxpr", "branches", "cond_jaxpr", "body_jaxpr"}

# JAX knows a jaxpr by its identity. So the same changes must give the same object, or a jitted
# function would be compiled again at each call.
_last_changes: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def fuse_scans(jaxpr: Any, implementation: str | None) -> Any:
    """The jaxpr with the kernels in place of its scans, inner ones first. It may be the same."""

    def fused(value: Any) -> Any:
        is_many = type(value) is tuple
        return tuple(map(fused, value)) if is_many else fuse_scans(value, implementation)

    def visit(equation: Any) -> Any:
        name, options = equation.primitive.name, equation.params
        if name not in _CALLS or (name in ("scan", "while") and is_jrnns_own(equation)):
            return equation
        if name == "scan" and takes_in_its_inner_loops(equation, implementation):
            return replacement(equation, implementation)
        inner = _inside(equation, lambda: {k: fused(options[k]) for k in options if k in _JAXPRS})
        if any(value != options[key] for key, value in inner.items()):
            equation = equation.replace(params=options | inner)
        return replacement(equation, implementation) if name == "scan" else equation

    return with_equations(jaxpr, list(map(visit, jaxpr.eqns)))


def _inside(equation: Any, function: Callable[[], Any]) -> Any:
    """Calls a function where an equation's jaxprs were traced. Only `shard_map` has other types."""
    if equation.primitive.name != "shard_map":
        return function()
    options, results = equation.params, []
    mapped = jax.shard_map(
        lambda: results.append(function()),
        mesh=options["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=options["newly_manual_axes"],
        check_vma=options["check_vma"],
    )
    with equation.ctx.manager:
        jax.eval_shape(mapped)
    return results[0]


def with_equations(jaxpr: Any, equations: Sequence[Any]) -> Any:
    """A jaxpr, closed or not, with as many other equations."""
    pairs = enumerate(zip(equations, jaxpr.eqns, strict=True))
    changes = [(index, new.params) for index, (new, old) in pairs if new is not old]
    if not changes:
        return jaxpr
    if _last_changes.get(jaxpr, (None,))[0] != changes:
        if (inner := getattr(jaxpr, "jaxpr", jaxpr)) is jaxpr:
            changed = jaxpr.replace(eqns=equations)
        else:
            changed = jaxpr.replace(jaxpr=inner.replace(eqns=equations))
        _last_changes[jaxpr] = changes, changed
    return _last_changes[jaxpr][1]


def evaluate(closed: Any, *arguments: Any) -> list[jax.Array]:
    return jaxpr_as_fun(closed)(*arguments)
