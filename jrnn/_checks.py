"""Argument checks. Each names the argument, what was expected, what came and the likely fix.

All of them run while tracing. Functions named after a kind of value return it, converted.
"""

import functools
import math
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jrnn._errors import ShapeError

Shape = tuple[int, ...]
# Concrete values stay in NumPy until they have been checked: under jit, jax.numpy would hide them.
AnyArray = jax.Array | np.ndarray

_FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
_LAYER_INPUTS = ("x", "xs")  # the names of the argument that a layer reads


def describe(value: Any) -> str:
    """A few words on what `value` is, for an error message."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isinstance(value, jax.Array | np.ndarray):
        return f"an array of type {value.dtype} and shape {value.shape}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with keys {list(value)}"
    text = repr(value)
    return text if len(text) <= 40 else f"a {type(value).__name__}"


# Shapes


def shape(name: str, array: Any, expected: Sequence[int], because: str, fix: str = "") -> None:
    """Refuses any shape but `expected`: "{name} has shape ..., but {because}. {fix}"."""
    try:
        chex.assert_shape([array], [tuple(expected)])
    except AssertionError:
        actual, expected = tuple(array.shape), tuple(expected)
        fix = _reshaping_fix(name, actual, expected) or fix or f"Pass shape {expected}."
        raise ShapeError(f"{name} has shape {actual}, but {because}. {fix}") from None


def min_rank(name: str, array: Any, rank: int, layout: str, fix: str = "") -> None:
    """Refuses an array with fewer than `rank` axes. `layout` is like "[..., T, D]"."""
    try:
        chex.assert_shape([array], [(..., *[None] * rank)])
    except AssertionError:
        message = f"{name} has shape {array.shape}, but must be {layout}. {fix}"
        raise ShapeError(message.strip()) from None


def _reshaping_fix(name: str, actual: Shape, expected: Shape) -> str:
    if actual == (*expected, 1):
        return f"Pass {name}[{':, ' * len(expected)}0]."
    if actual == (1, *expected):
        return f"Pass {name}[0]."
    return ""


# Arrays


def array(name: str, value: Any) -> AnyArray:
    """A JAX array as it is; anything else that holds numbers as a NumPy array that JAX can read."""
    if isinstance(value, jax.Array):
        return value
    leaves = jax.tree.leaves(value)
    if name in _LAYER_INPUTS and any(map(_has_axes, leaves)) and leaves[0] is not value:
        # NumPy would stack them into one more batch axis, and every other check would pass.
        raise TypeError(
            f"{name} must be one array, but is {describe(value)}. Concatenate several inputs along "
            "their last axis, or pass the others as extras. To make rows of them, use jnp.stack."
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return jnp.asarray(value)
    try:
        converted = np.asarray(value)
    except ValueError:
        raise ShapeError(f"{name} has rows of different lengths. Pad them to one length.") from None
    if converted.dtype.kind in "OSU" and converted is not value:
        raise TypeError(f"{name} must be an array, but is {describe(value)}.")
    # A compiled function that has seen one byte order would misread the other.
    return converted if converted.dtype.isnative else converted.astype(converted.dtype.name)


def _has_axes(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def jax_array(name: str, value: Any) -> jax.Array:
    """A JAX array of any type. Refuses 64-bit integers of which JAX would keep only 32 bits."""
    value = array(name, value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        narrow = jax.dtypes.canonicalize_dtype(value.dtype)
        if (lost := value[value.astype(narrow) != value]).size:
            raise ValueError(
                f"{name} holds {lost[0]}, which doesn't fit in {narrow}. "
                "Pass smaller numbers, or turn on jax_enable_x64."
            )
    return jnp.asarray(value)


def floats(name: str, value: Any, fix: str = "") -> jax.Array:
    """A JAX array of a 16-, 32- or 64-bit floating type."""
    value = array(name, value)
    if value.dtype.name not in _FLOAT_TYPES:
        fix = fix or f"Pass {name}.astype('float32')."
        raise TypeError(f"{name} must be floating point, but has type {value.dtype}. {fix}")
    return jnp.asarray(value)


def integers(name: str, value: Any) -> AnyArray:
    """An array of any integer type. An empty list counts as one."""
    converted = array(name, value)
    if converted.size == 0 and isinstance(value, list | tuple):
        return converted.astype(np.int32)
    if not jnp.issubdtype(converted.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be integers, but has type {converted.dtype}. Pass {name}.astype('int32')."
        )
    return converted


def booleans(name: str, value: Any, meaning: str) -> jax.Array:
    """A boolean JAX array. `meaning` says what True stands for."""
    value = array(name, value)
    if value.dtype != np.bool_:
        raise TypeError(
            f"{name} must be boolean (True = {meaning}), but has type {value.dtype}. "
            f"Pass a comparison, such as {name} != 0."
        )
    return jnp.asarray(value)


def random_key(name: str, value: Any) -> jax.Array:
    """One PRNG key, typed or raw."""
    if isinstance(value, jax.Array | np.ndarray):
        value = array(name, value)
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            shape(name, value, (), "must be one key", "Pass one of the keys.")
            return jnp.asarray(value)
        if value.dtype == np.uint32 and value.shape in ((2,), (4,)):
            return jnp.asarray(value)
    raise TypeError(
        f"{name} must be a PRNG key, but is {describe(value)}. Pass jax.random.key(seed)."
    )


# Values, which can be refused only when they are concrete


def concrete(value: AnyArray) -> np.ndarray | None:
    """The values of an array, or None if it is traced or partly held by another process."""
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    return np.asarray(value)


def within(values: AnyArray, highest: int) -> jax.Array:
    """Where 0 <= values <= highest, for integers of any width."""
    values = jnp.asarray(values)
    if values.dtype.itemsize < 4:  # too narrow to be compared with highest
        values = values.astype(jnp.int32)
    return (values >= 0) & (values <= highest)


def lengths(
    name: str, value: Any, batch_shape: Shape, limit: int, *, of: str
) -> tuple[jax.Array, jax.Array | None]:
    """Checks lengths along an axis of size `limit` of the argument named `of`.

    Returns:
        The lengths as int32, all in range, and which rows were valid. That is None for concrete
        lengths, since bad ones raise. A bad traced length becomes 0.
    """
    value = integers(name, value)
    shape(name, value, batch_shape, f"{of} has batch shape {batch_shape}", "Pass one length a row.")
    known = concrete(value)
    if known is None:
        valid = within(value, limit)
        return jnp.where(valid, value.astype(jnp.int32), 0), valid
    bad = known[(known < 0) | (known > limit)]
    if bad.size:
        raise ValueError(
            f"{name} must be between 0 and {limit}, the padded length of {of}, but holds {bad[0]}."
        )
    return jnp.asarray(value.astype(np.int32)), None


def spoil_rows(tree: Any, valid: jax.Array | None) -> Any:
    """Sets the rows that aren't `valid` to NaN (floats) or -1 (integers), with zero gradient."""
    if valid is None:
        return tree

    def spoil(leaf: jax.Array) -> jax.Array:
        rows = jnp.expand_dims(valid, range(valid.ndim, leaf.ndim))
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            # NaN is made in the bad rows alone: a constant would set off jax.debug_nans in all.
            return jnp.where(rows, leaf, 0) + jnp.sqrt(rows.astype(leaf.dtype) - 1)
        return jnp.where(rows, leaf, -1) if jnp.issubdtype(leaf.dtype, jnp.signedinteger) else leaf

    return jax.tree.map(spoil, tree)


# Options, which are plain Python values


def option(name: str, value: Any, choices: Collection[str | None]) -> None:
    """Refuses anything but one of `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, but is {describe(value)}.")


def flag(name: str, value: Any) -> bool:
    """True or False."""
    if not isinstance(value, bool | np.bool_):
        raise _wrong_option(name, value, "True or False")
    return bool(value)


def integer(name: str, value: Any, *, minimum: int | None = None) -> int:
    """A Python or NumPy integer, no less than `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _wrong_option(name, value, "an integer")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}.")
    return int(value)


def size(name: str, value: Any) -> int:
    """The size of an axis that can't be empty."""
    if integer(name, value) < 1:
        raise ShapeError(f"{name} must be at least 1, but is {value}.")
    return int(value)


def is_symbolic(*shapes: Shape) -> bool:
    """Whether `jax.export` has left any of the sizes open."""
    return any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)


def fixed_size(owner: str, axis: str, value: int) -> int:
    """The size of an axis that `jax.export` may not leave symbolic."""
    if jax.export.is_symbolic_dim(value):
        raise ShapeError(
            f"{owner} needs a fixed {axis}, but got the symbolic size {value}. "
            f"Pad {axis} to a fixed size, and pass the lengths."
        )
    return value


def number(name: str, value: Any, *, positive: bool = False) -> float:
    """A finite Python or NumPy number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _wrong_option(name, value, "a number")
    if not math.isfinite(value) or (positive and value <= 0):
        raise ValueError(f"{name} must be finite{' and above 0' * positive}, but is {value}.")
    return float(value)


def dropout_rate(name: str, value: Any) -> float:
    """A probability below 1."""
    if not 0 <= number(name, value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, but is {value}.")
    return float(value)


def function(name: str, value: Any, example: str) -> Any:
    """Anything callable."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, such as {example}, but is {describe(value)}.")
    return value


def float_type(name: str, value: Any) -> np.dtype:
    """A 16-, 32- or 64-bit floating type; float64 means float32 unless JAX has it enabled."""
    try:
        if value is not None and jnp.dtype(value).name in _FLOAT_TYPES:
            return jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    except TypeError:
        pass
    raise TypeError(f"{name} must be one of {', '.join(_FLOAT_TYPES)}, but is {describe(value)}.")


def batch_shape(name: str, value: Any) -> Shape:
    """A tuple of axis sizes."""
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must be a tuple, such as (batch,), but is {describe(value)}.")
    for axis in value:
        if not jax.export.is_symbolic_dim(axis):
            integer(name, axis, minimum=0)
    return tuple(value)


def _wrong_option(name: str, value: Any, expected: str) -> TypeError:
    fix = " Under jit, close over it or make it static." * isinstance(value, jax.core.Tracer)
    return TypeError(f"{name} must be {expected}, but is {describe(value)}.{fix}")


# Memory


def memory(work: str, needed: int, fix: str) -> None:
    """Refuses work that needs more bytes than a device has, before a host starts to swap."""
    if needed > (available := _device_memory()):
        raise ValueError(
            f"{work} needs about {needed / 1e9:.0f} GB, but a device has "
            f"{available / 1e9:.0f} GB. {fix}"
        )


@functools.cache
def _device_memory() -> float:
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics.get("bytes_limit", math.inf)
    if os.name == "posix":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


# Pytrees


def tree(name: str, value: Any, template: Any, owner: str, fix: str) -> Any:
    """A pytree of JAX arrays with the structure and shapes of `template`, which `owner` needs.

    A list may stand for a tuple and any mapping for a dict, as checkpoints often return them.
    """
    if isinstance(template, jax.ShapeDtypeStruct):
        if not hasattr(value, "shape"):
            raise TypeError(f"{name} must be an array for {owner}, but is {describe(value)}. {fix}")
        shape(name, value, template.shape, f"{owner} needs {template.shape}", fix)
        is_float = jnp.issubdtype(template.dtype, jnp.floating)
        return floats(name, value) if is_float else jax_array(name, value)

    if type(template) is dict and isinstance(value, Mapping):
        value = dict(value)
        missing = [key for key in template if key not in value]
        surplus = [key for key in value if key not in template]
        if missing or surplus:
            faults = [f"lacks {missing}"] * bool(missing) + [f"has extra {surplus}"] * bool(surplus)
            raise ValueError(f"{name} {' and '.join(faults)} for {owner}. {fix}")
    elif type(template) is tuple and type(value) is list:
        value = tuple(value)

    templates, structure = _children(template)
    children, given_structure = _children(value)
    if given_structure != structure:
        expected = describe(template) if type(template) in (tuple, dict) else _outline(template)
        raise TypeError(f"{name} must be {expected} for {owner}, but is {describe(value)}. {fix}")
    return structure.unflatten(
        tree(name + jax.tree_util.keystr(path), child, child_template, owner, fix)
        for (path, child_template), (_, child) in zip(templates, children, strict=True)
    )


def _children(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)


def _outline(node: Any) -> str:
    """Such as "LSTMState(h=..., c=...)"."""
    fields = (jax.tree_util.keystr(path, simple=True) for path, _ in _children(node)[0])
    return f"{type(node).__name__}({', '.join(f'{field}=...' for field in fields)})"
