"""The user's `predict` or `join` as it is now: a program, and the arrays that it closes over."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Equal to another if they compute the same, so that `jit` reuses what it has compiled."""

    jaxpr: Jaxpr
    results: Any  # their pytree structure

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def equations(self) -> Iterator[JaxprEqn]:
        """Those of inner programs too."""
        return (equation for jaxpr in _nested(self.jaxpr) for equation in jaxpr.eqns)

    @cached_property
    def _identity(self) -> Hashable:
        """The program's text, and the values that the text leaves out."""
        atoms = [atom for equation in self.equations() for atom in equation.invars]
        values = [atom.val for atom in (*atoms, *self.jaxpr.outvars) if isinstance(atom, Literal)]
        values += [value for jaxpr in _nested(self.jaxpr) for value in getattr(jaxpr, "consts", ())]
        return str(self.jaxpr), self.results, *map(_identity_of, values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A pytree that is called like the function, with arguments of the types it was traced for."""

    closed_over: list[Any]
    program: Program = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> Self:
        # JAX would hand back an earlier trace of the same function object.
        traced, results = jax.make_jaxpr(partial(function), return_shape=True)(*arguments)
        # A jaxpr may hold on to its constants, so this one takes them as arguments.
        evaluate = jax.make_jaxpr(partial(jax.core.eval_jaxpr, traced.jaxpr))
        jaxpr = evaluate(traced.consts, *jax.tree.leaves(arguments)).jaxpr
        return cls(list(traced.consts), Program(jaxpr, jax.tree.structure(results)))

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.tree.leaves((self.closed_over, arguments))
        return self.program.results.unflatten(jax.core.eval_jaxpr(self.program.jaxpr, [], *leaves))


def _nested(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[Jaxpr | ClosedJaxpr]:
    yield jaxpr
    for equation in jaxpr.eqns:
        for value in jax.tree.leaves(list(equation.params.values())):
            if isinstance(value, Jaxpr | ClosedJaxpr):
                yield from _nested(value)


def _identity_of(value: Any) -> Hashable:
    """A JAX array can't change, and the program keeps it alive."""
    return id(value) if isinstance(value, jax.Array) else np.asarray(value).tobytes()
