"""Turns one thread's jaxpr into a NumPy function for all threads.

A value becomes a vector with one entry a thread, or stays a scalar if no thread can differ.
"""

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import Literal, Primitive

# Opaque to JAX. It has `run(threads, *operands) -> results`, and the results' `types`.
instruction = Primitive("simt_instruction")
instruction.multiple_results = True
instruction.def_abstract_eval(lambda *operands, run, types: types)


def _divide(x: Any, y: Any) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y  # toward zero


def _convert(dtype: np.dtype, x: Any) -> Any:
    if x.dtype.kind == "f" and dtype.kind == "i":  # a GPU saturates, and takes NaN to zero
        x = np.nan_to_num(x.astype(np.float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.astype(dtype)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge", "xor")
    },
    "div": _divide,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "sign": np.sign,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right_arithmetic": operator.rshift,
    "select_n": lambda which, no, yes: np.where(which, yes, no),
}


def translate(jaxpr: Any) -> Callable[..., list[Any]]:
    """`program(threads, *constants, *arguments) -> results`."""
    _refuse_bit_tests(jaxpr)
    slots: dict[int, int] = {}
    initial: list[Any] = []

    def slot(atom: Any) -> int:
        if id(atom) not in slots:
            slots[id(atom)] = len(initial)
            scalar = atom.aval.dtype.type
            initial.append(scalar(atom.val) if isinstance(atom, Literal) else None)
        return slots[id(atom)]

    inputs = len([slot(variable) for variable in (*jaxpr.constvars, *jaxpr.invars)])
    steps = [
        (_step(equation), list(map(slot, equation.invars)), list(map(slot, equation.outvars)))
        for equation in jaxpr.eqns
    ]
    outputs = list(map(slot, jaxpr.outvars))

    # Dropping each vector after its last use keeps the others in the processor's cache.
    last_use = {index: step for step, (_, operands, _) in enumerate(steps) for index in operands}
    spent = collections.defaultdict(list)
    for index in last_use.keys() - outputs:
        spent[last_use[index]].append(index)
    code = [(*step, spent[index]) for index, step in enumerate(steps)]

    def program(threads: Any, *arguments: Any) -> list[Any]:
        values = [*arguments, *initial[inputs:]]
        for run, operands, results, dead in code:
            for index, value in enumerate(run(threads, *[values[i] for i in operands])):
                values[results[index]] = value
            for index in dead:
                values[index] = None
        return [values[index] for index in outputs]

    return program


def _refuse_bit_tests(jaxpr: Any) -> None:
    """The simulator runs a kernel as it is written, so it must refuse what ptxas miscompiles."""
    masked = set()
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, equation.invars
        literals = [atom.val for atom in operands if isinstance(atom, Literal)]
        if name == "and" and equation.outvars[0].aval.dtype == np.int32:
            if any(int(mask).bit_count() == 1 for mask in literals):
                masked.add(id(equation.outvars[0]))
        elif name in ("eq", "ne") and literals and not masked.isdisjoint(map(id, operands)):
            raise ValueError("A kernel tests a bit with a constant mask. Use `Machine.has_bit`.")


def _step(equation: Any) -> Callable[..., Any]:
    name, options = equation.primitive.name, equation.params
    if equation.primitive is instruction:
        return options["run"]
    if name == "jit":
        return _translate_call(options["jaxpr"])
    if name in ("convert_element_type", "bitcast_convert_type"):
        dtype = np.dtype(options["new_dtype"])
        if dtype == np.bool_ != equation.invars[0].aval.dtype:
            raise ValueError("A kernel casts to bool, which Mosaic can't. Compare with zero.")
        if name == "bitcast_convert_type":
            return lambda _, x: [x.view(dtype)]
        return lambda _, x: [_convert(dtype, x)]
    if name not in _OPERATIONS or equation.outvars[0].aval.shape:
        raise NotImplementedError(f"The simulator has no rule for `{equation}`.")
    operation = _OPERATIONS[name]
    return lambda _, *operands: [operation(*operands)]


@functools.lru_cache(256)
def _translate_call(closed: Any) -> Callable[..., list[Any]]:
    """Most of `jax.numpy` is jitted, so the same few jaxprs come again and again."""
    return translate(closed.jaxpr)
