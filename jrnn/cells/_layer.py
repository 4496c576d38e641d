"""What cells, stacks and bidirectional layers share, and the checks of their pytrees."""

import abc
import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn.cells._key import LayerKey, attributes, cache_like_jit
from jrnn.cells._precision import cast_floats

Params = Any
State = Any
Output = Any  # an array, or a pytree of them


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layer(abc.ABC):
    """A frozen, hashable description of a recurrent layer. It holds no arrays."""

    @abc.abstractmethod
    def init(self, key: jax.Array, input_size: int, *, dtype: DTypeLike = jnp.float32) -> Params:
        """Draws the parameters for inputs `[..., input_size]`, stored as `dtype`."""

    @abc.abstractmethod
    def initial_state(self, batch_shape: Shape, *, dtype: DTypeLike = jnp.float32) -> State:
        """The state that a sequence starts from: a pytree with leaves `[*batch_shape, ...]`."""

    @property
    def output_size(self) -> int:
        """The size of the last axis of the outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define output_size.")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # The dataclass decorator keeps a method that the class itself holds.
        inherited = {"__repr__": cls.__repr__, "__eq__": Layer.__eq__}
        if vars(cls).get("__eq__") is Layer.__eq__ and cls.__hash__ is None:
            del cls.__hash__  # slots=True has copied the class, and Python saw an == with no hash
        for name in inherited.keys() - vars(cls).keys():
            setattr(cls, name, inherited[name])

    # A layer may be a static argument of a user's jit, which takes equal ones for the same.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and LayerKey(self) == LayerKey(other)

    def __hash__(self) -> int:
        return hash((type(self), attributes(self)))

    def __repr__(self) -> str:
        options = (
            f"{field.name}={getattr(value, '__name__', None) or repr(value)}"
            for field in dataclasses.fields(self)
            if field.repr and repr(value := getattr(self, field.name)) != repr(field.default)
        )
        return re.sub(r" at 0x[0-9a-f]+", "", f"{type(self).__name__}({', '.join(options)})")

    def __getstate__(self) -> dict[str, Any]:
        return {name: _by_name(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for field in dataclasses.fields(self):  # the pickle may be older than some of them
            if field.name in state or not field.init:
                continue
            if field.default is not dataclasses.MISSING:
                # Unless that would hide a subclass's method of the same name.
                if inspect.getattr_static(type(self), field.name) is field.default:
                    vars(self)[field.name] = field.default
            elif field.default_factory is not dataclasses.MISSING:
                vars(self)[field.name] = field.default_factory()
        for name, value in state.items():
            is_name = isinstance(value, _FunctionName)
            vars(self)[name] = pkgutil.resolve_name(value) if is_name else value

    def _takes(self, keyword: str) -> bool:
        """Whether the `step` of any cell in this layer names a keyword, such as `extras`."""
        return False

    def _check_field(self, name: str, check: Callable[..., Any], **options: Any) -> None:
        """Checks a field, and stores it in the plain form that the check returns."""
        object.__setattr__(self, name, check(name, getattr(self, name), **options))


class _FunctionName(str):
    """Stands for a function such as `jnp.tanh`, which pickle refuses and a copy doesn't equal."""


def _by_name(value: Any) -> Any:
    name = getattr(value, "__name__", "")
    for module in (jnp, jax.nn):
        if callable(value) and vars(module).get(name) is value:
            return _FunctionName(f"{module.__name__}:{name}")
    return value


def refuse_flax_module(name: str, value: Any) -> None:
    """Refuses one of Flax's own cells or RNNs in the place of a layer, and says how to run it."""
    packages = [each.__module__.partition(".")[0] for each in type(value).__mro__]
    if "flax" in packages and "jrnn" not in packages:
        raise TypeError(
            f"{name} must be one of jrnn's, but is the Flax module {type(value).__name__}. "
            "jrnn.fuse runs a Flax model as it is, and jrnn.interop.from_flax converts a cell."
        )


def checked_layer(name: str, value: Any) -> Layer:
    """Refuses anything but a hashable layer."""
    if not isinstance(value, Layer):
        refuse_flax_module(name, value)
        raise TypeError(
            f"{name} must be a cell, a Stack or a Bidirectional, such as jrnn.LSTMCell(128), "
            f"but is {_checks.describe(value)}."
        )
    try:
        hash(value)
    except TypeError as error:
        raise TypeError(
            f"{name} must be hashable, but {type(value).__name__} isn't ({error}). "
            "Keep arrays in the parameters, and use tuples for lists."
        ) from None
    return value


def takes_dtype(method: Callable[..., Any]) -> bool:
    """Whether a method has the `dtype` option, which a user's cell may leave out."""
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == "dtype" or each.kind is each.VAR_KEYWORD for each in parameters)


def build(method: Callable[..., Any], *arguments: Any, dtype: DTypeLike) -> Any:
    """Calls any layer's `init` or `initial_state`, for a result in `dtype`."""
    if takes_dtype(method):
        return method(*arguments, dtype=dtype)
    return cast_floats(method(*arguments), dtype)


def fresh_state(layer: Layer, batch_shape: Shape, dtype: DTypeLike) -> State:
    """The layer's initial state, with every float in `dtype`."""
    return cast_floats(build(layer.initial_state, batch_shape, dtype=dtype), dtype)


def checked_params(layer: Layer, params: Params, input_size: int) -> Params:
    """`params` as JAX arrays, if they are what `layer.init` makes for this input size."""
    return _checks.tree(
        "params",
        params,
        _params_template(LayerKey(layer), input_size),
        f"{type(layer).__name__} on inputs of size {input_size}",
        f"Check the inputs' last axis, or make params with this layer's init(key, {input_size}).",
    )


def checked_state(
    layer: Layer, state: State, batch_shape: Shape, dtype: DTypeLike, name: str = "state"
) -> State:
    """`state` cast to `dtype`, if it is laid out like `layer.initial_state(batch_shape)`."""
    state = _checks.tree(
        name,
        state,
        state_template(layer, batch_shape),
        f"{type(layer).__name__} with batch shape {batch_shape}",
        f"Start from this layer's initial_state({batch_shape}).",
    )
    return cast_floats(state, dtype)


def checked_result(source: str, result: Any, like: Any) -> Any:
    """What a cell's method returned, in the types of `like`, if it has that structure and shape."""
    template = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
    fix = "A step keeps the layout of initial_state, and its output has output_size units."
    return jax.tree.map(
        lambda leaf, like: leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype),
        _checks.tree(source, result, template, "the next step", fix),
        template,
    )


def state_template(layer: Layer, batch_shape: Shape) -> State:
    """The shapes and types of a layer's state."""
    return _state_template(LayerKey(layer), batch_shape)


@cache_like_jit(0, 1)
def _state_template(key: LayerKey[Layer], batch_shape: Shape) -> State:
    layer = key.layer

    def initial_state() -> State:
        options = {"dtype": jnp.float32} if takes_dtype(layer.initial_state) else {}
        state = layer.initial_state(batch_shape, **options)
        for leaf in filter(dataclasses.is_dataclass, jax.tree.leaves(state)):
            raise TypeError(
                f"{type(layer).__name__}.initial_state() must return a pytree, but "
                f"{type(leaf).__name__} isn't one. Add @jax.tree_util.register_dataclass to it."
            )
        return state

    template = jax.eval_shape(initial_state)
    for path, leaf in jax.tree.leaves_with_path(template):
        _checks.shape(
            f"{type(layer).__name__}.initial_state({batch_shape}){jax.tree_util.keystr(path)}",
            leaf,
            (*batch_shape, *leaf.shape[len(batch_shape) :]),
            "every array of a state must begin with the batch shape",
        )
    return template


@cache_like_jit(0, 1)
def _params_template(key: LayerKey[Layer], input_size: int) -> Params:
    def init() -> Params:
        return build(key.layer.init, jax.random.key(0), input_size, dtype=jnp.float32)

    try:
        return jax.eval_shape(init)
    except jax.errors.JAXTypeError:  # an initializer that needs values, as one in NumPy does
        with jax.ensure_compile_time_eval():
            params = init()
        return jax.eval_shape(lambda: params)
