"""Caches of what was traced from a layer: what stands for the layer, and how long they last."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

import jax
import numpy as np

AnyLayer = TypeVar("AnyLayer")
Result = TypeVar("Result")


class LayerKey(Generic[AnyLayer]):
    """A layer, equal to another only if it has the same class and holds the same values.

    Fields marked `compare=False` count, as do attributes that aren't fields, and 1, 1.0 and True
    all differ. A layer's own `==` says the same, but a subclass may replace that, and a key is a
    snapshot: it stays as it is when a list or an array inside the layer changes.
    """

    def __init__(self, layer: AnyLayer) -> None:
        self.layer = layer
        self._contents = _describe_attributes(layer, (id(layer),))
        self._hash = hash(self._contents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LayerKey) and self._contents == other._contents

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self.layer)


def cache_like_jit(
    *static_argnums: int,
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Keeps a function's result for just as long as `jax.jit` would keep its trace.

    So it is called again for arrays of new shapes or types, under other JAX settings, and after
    `jax.clear_caches()`. It gets its arrays as tracers, and must not return them.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        def boxed(*arguments: Any) -> _Identity:
            return _Identity(function(*arguments))

        jitted = jax.jit(boxed, static_argnums=static_argnums)
        return functools.wraps(function)(lambda *arguments: jitted.eval_shape(*arguments).value)

    return decorate


def attributes(instance: object) -> tuple[tuple[str, Any], ...]:
    """The names and values of all that an object holds, but for its cached properties."""
    names = {*getattr(instance, "__dict__", ()), *_slots(type(instance))}
    return tuple(
        (name, getattr(instance, name, None))
        for name in sorted(names)
        if not isinstance(getattr(type(instance), name, None), functools.cached_property)
    )


def _slots(cls: type) -> list[str]:
    slotted = (base for base in cls.__mro__ if vars(base).get("__slots__"))
    members = (member for base in slotted for member in vars(base).items())
    return [name for name, member in members if inspect.ismemberdescriptor(member)]


@jax.tree_util.register_static
class _Identity:
    """Compares an object by its address, and keeps it alive so that no other gets that address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _describe_attributes(instance: object, enclosing: tuple[int, ...]) -> Hashable:
    described = ((name, _describe(value, enclosing)) for name, value in attributes(instance))
    return type(instance), *described


def _describe(value: Any, enclosing: tuple[int, ...]) -> Hashable:
    """A snapshot of a value. `enclosing` are the addresses of the objects that it was found in."""
    kind: Any = type(value)
    if value is None or kind in (bool, int, str):
        return kind, value
    if id(value) in enclosing:
        return "cycle", enclosing.index(id(value))
    enclosing = (*enclosing, id(value))
    if isinstance(value, float | complex | np.generic | np.ndarray | jax.Array):
        return kind, _describe_array(value)
    if isinstance(value, tuple | list | set | frozenset):
        return kind, *(_describe(item, enclosing) for item in value)
    if isinstance(value, Mapping):
        return kind, *(_describe(item, enclosing) for item in value.items())
    if dataclasses.is_dataclass(kind):  # layers are among them
        return _describe_attributes(value, enclosing)
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return kind, value


def _describe_array(value: Any) -> Hashable:
    """By its bits, which tell 0.0 from -0.0, and make a NaN equal itself."""
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # it is traced, a PRNG key, or partly on other hosts
        return _Identity(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
