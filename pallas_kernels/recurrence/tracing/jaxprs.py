"""A step's jaxpr as one flat list of equations, each marked with what it depends on."""

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun

from pallas_kernels.recurrence.expression import NotFusableError

CALLS = {"jit", "closed_call", "checkpoint", "remat2"}
CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}


class Varies(enum.IntEnum):
    """The most that an array may vary with. Each includes those before it."""

    NEVER = 0
    BY_WEIGHTS = 1
    BY_ROW = 2
    BY_STEP = 3
    BY_STATE = 4


def called_jaxpr(equation: Any) -> Any:
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def equation_function(jaxpr: Any, equation: Any) -> Callable[..., list[Any]]:
    """One of a jaxpr's equations, as a function of its operands."""
    inputs = [Var(atom.aval) for atom in equation.invars]
    outputs = [Var(var.aval) for var in equation.outvars]
    return _function(jaxpr, inputs, [equation.replace(invars=inputs, outvars=outputs)], outputs)


def _function(
    like: Any, inputs: Sequence[Var], equations: Sequence[Any], outputs: Sequence[Var]
) -> Callable[..., list[Any]]:
    effects = {effect for equation in equations for effect in equation.effects}
    debug_info = like.debug_info.with_unknown_names()
    jaxpr = Jaxpr([], list(inputs), list(outputs), list(equations), effects, debug_info)
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, []))


class FlatJaxpr:
    """A jaxpr with its calls inlined, but for those that have a derivative of their own.

    Attributes:
        equations: Those that the outputs need, in order.
        constants: The values of the variables that stand for closed-over arrays.
        producers: The equation that gives each variable.
    """

    def __init__(self, closed: Any, varies: Sequence[Varies]) -> None:
        self._jaxpr, self.inputs = closed.jaxpr, list[Any](closed.jaxpr.invars)
        self.constants: dict[Var, Any] = {}
        self.equations: list[Any] = []
        self.outputs = self._inline(closed, self.inputs)
        self.equations = self.needed(self.outputs)
        self.producers = {var: each for each in self.equations for var in each.outvars}
        self._varies = dict(zip(self.inputs, varies, strict=True))
        for equation in self.equations:
            most = max(map(self.varies, equation.invars), default=Varies.NEVER)
            self._varies |= dict.fromkeys(equation.outvars, most)

    def varies(self, atom: Any) -> Varies:
        return Varies.NEVER if isinstance(atom, Literal) else self._varies.get(atom, Varies.NEVER)

    def needed(self, atoms: Iterable[Any]) -> list[Any]:
        """The equations that give `atoms`, in order."""
        wanted, found = set(variables(atoms)), []
        for equation in reversed(self.equations):
            if not wanted.isdisjoint(equation.outvars):
                wanted.update(variables(equation.invars))
                found.append(equation)
        return found[::-1]

    def reached_from(self, inputs: Iterable[Var], stops: Iterable[str] = ()) -> set[Var]:
        """The variables that depend on `inputs`, other than through the primitives in `stops`."""
        found = set(inputs)
        for equation in self.equations:
            if equation.primitive.name not in stops and found & set(variables(equation.invars)):
                found.update(equation.outvars)
        return found

    @functools.cached_property
    def differentiable(self) -> set[Var]:
        """The variables that a gradient flows through."""
        floats = [var for var in self.inputs if is_float(var.aval)]
        return {var for var in self.reached_from(floats, ["stop_gradient"]) if is_float(var.aval)}

    def narrowest_type(self, var: Any) -> np.dtype:
        """A variable's type, or the 16-bit one that it was cast from."""
        equation = self.producers.get(var)
        is_cast = equation and equation.primitive.name == "convert_element_type"
        source = equation.invars[0].aval.dtype if equation and is_cast else None
        widened = var.aval.dtype == jnp.float32 and source in (jnp.bfloat16, jnp.float16)
        return np.dtype(source if widened else var.aval.dtype)

    def add_constant(self, value: Any) -> Var:
        var = Var(jax.typeof(value))
        self.constants[var] = value
        return var

    def function(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Callable[..., list[Any]]:
        """The equations that give `outputs`, as a function of `inputs`."""
        function = _function(self._jaxpr, [*self.constants, *inputs], self.needed(outputs), outputs)
        return functools.partial(function, *self.constants.values())

    def equation_function(self, equation: Any) -> Callable[..., list[Any]]:
        return equation_function(self._jaxpr, equation)

    def _inline(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        """Appends a jaxpr's equations, with new variables, as it may be called more than once."""
        jaxpr = getattr(closed, "jaxpr", closed)
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            names[var] = Var(var.aval)
            self.constants[names[var]] = value

        def renamed(atoms: Iterable[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            operands = renamed(equation.invars)
            if equation.primitive.name in CALLS:
                results = self._inline(called_jaxpr(equation), operands)
            elif equation.effects:
                raise NotFusableError(f"has a side effect in `{equation.primitive.name}`")
            else:
                results = [Var(var.aval) for var in equation.outvars]
                self.equations.append(equation.replace(invars=operands, outvars=results))
            names |= zip(equation.outvars, results, strict=True)
        return renamed(jaxpr.outvars)


def variables(atoms: Iterable[Any]) -> list[Var]:
    """The distinct atoms that aren't literals."""
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal)))
