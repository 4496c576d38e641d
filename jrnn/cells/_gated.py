"""Cells whose step is two matmuls and an elementwise function."""

import abc
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn.cells._boxes import unbox
from jrnn.cells._cell import Cell, overrides_step, step_arguments
from jrnn.cells._layer import State, checked_result
from jrnn.cells._precision import cast_floats, is_float, matmul, per_unit

Weights = dict[str, jax.Array]
Gates = tuple[jax.Array, ...]
Initializer = Callable[..., jax.Array]
Activation = Callable[[jax.Array], jax.Array]

MATMUL_PARAMS = ("input_kernel", "recurrent_kernel", "bias")
# The field of the initializer that draws each parameter.
DRAWN_BY = {
    "input_kernel": "kernel_init",
    "projection_kernel": "kernel_init",
    "recurrent_kernel": "recurrent_kernel_init",
    "bias": "bias_init",
    "candidate_bias": "bias_init",
}


# The default initializers have names, where JAX's are closures, so that a cell can be pickled.
def lecun_normal(key: jax.Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> jax.Array:
    return initializers.lecun_normal()(key, shape, dtype)


def orthogonal(key: jax.Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> jax.Array:
    return initializers.orthogonal()(key, shape, dtype)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GatedCell(Cell):
    """A cell whose step is `gates(state, x·W + b, h·R)`.

    A subclass sets `num_gates` (G) and defines `gates`. The state is one array `[..., H]`, or, if
    `initial_state` is overridden, a pytree dataclass of such arrays whose field `h` is the output.
    The parameters are `input_kernel [D, G·H]`, `recurrent_kernel [H, G·H]`, `bias [G·H]` and
    whatever `init_unit_params` adds.

    Attributes:
        hidden_size: The number of units, H.
        use_bias: Whether there is a bias.
        recurrent_dropout: The chance of hiding a unit of h from the recurrent matmul, for a whole
            sequence. It applies only when `run` is given a `dropout_key`.
        kernel_init: Draws `input_kernel`.
        recurrent_kernel_init: Draws `recurrent_kernel`, gate by gate.
        bias_init: Draws `bias`.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> class MinimalCell(jrnn.GatedCell):
        ...     num_gates = 2
        ...
        ...     def gates(self, unit_params, state, from_input, from_hidden):
        ...         z = jax.nn.sigmoid(from_input[0] + from_hidden[0])
        ...         return z * state + (1 - z) * jnp.tanh(from_input[1] + from_hidden[1])
        >>> cell = MinimalCell(8)
        >>> state, ys = jrnn.run(cell, cell.init(jax.random.key(0), 3), jnp.ones((2, 5, 3)))
        >>> ys.shape
        (2, 5, 8)
    """

    num_gates: ClassVar[int]

    hidden_size: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    recurrent_dropout: float = 0.0
    kernel_init: Initializer = lecun_normal
    recurrent_kernel_init: Initializer = orthogonal
    bias_init: Initializer = initializers.zeros

    def __post_init__(self) -> None:
        _checks.size(f"{type(self).__name__}.num_gates", getattr(self, "num_gates", None))
        self._check_field("hidden_size", _checks.size)
        self._check_field("use_bias", _checks.flag)
        self._check_field("recurrent_dropout", _checks.dropout_rate)
        for name in ("kernel_init", "recurrent_kernel_init", "bias_init"):
            self._check_field(name, _checks.function, example="jax.nn.initializers.normal()")
        for name, value in vars(self).items():
            if name not in DRAWN_BY.values() and _has_weights(value):
                warnings.warn(
                    f"{type(self).__name__}'s {name} holds parameters, which are never trained: "
                    "they aren't among those of init. To train them, write a GatedCell that "
                    "returns them from init_unit_params.",
                    stacklevel=4,
                )

    @abc.abstractmethod
    def gates(
        self, unit_params: Weights, state: State, from_input: Gates, from_hidden: Gates
    ) -> State:
        """The cell's equations, in plain `jax.numpy`.

        All the arrays are `[..., H]`.

        Args:
            unit_params: The arrays of `init_unit_params`.
            state: The state before this step.
            from_input: `x·W + b`, one array a gate.
            from_hidden: `h·R`, one array a gate.

        Returns:
            The new state.
        """

    def init_unit_params(self, key: jax.Array, dtype: DTypeLike) -> Weights:
        """Draws parameters with one value a unit: name -> `[H]`. There are none by default."""
        return {}

    @property
    def output_size(self) -> int:
        """The size of h."""
        return self.hidden_size

    def init(self, key: jax.Array, input_size: int, *, dtype: DTypeLike = jnp.float32) -> Weights:
        """Draws the parameters for inputs `[..., input_size]` in float32, and casts to `dtype`."""
        key = _checks.random_key("key", key)
        input_size = _checks.size("input_size", input_size)
        dtype = _checks.float_type("dtype", dtype)
        input_key, recurrent_key, bias_key, unit_key, mixing_key = jax.random.split(key, 5)
        width = self.num_gates * self.hidden_size
        blocks = [
            self._draw("recurrent_kernel_init", gate_key, (self.output_size, self.hidden_size))
            for gate_key in jax.random.split(recurrent_key, self.num_gates)
        ]
        params = {
            "input_kernel": self._draw("kernel_init", input_key, (input_size, width)),
            "recurrent_kernel": jnp.concatenate(blocks, axis=1),
        }
        if self.use_bias:
            params["bias"] = self._draw("bias_init", bias_key, (width,))
        params |= self._checked_unit_params(self.init_unit_params(unit_key, jnp.float32))
        return cast_floats(params | self._init_mixing_params(mixing_key), dtype)

    def initial_state(self, batch_shape: Shape, *, dtype: DTypeLike = jnp.float32) -> State:
        """Zeros, `[*batch_shape, H]`."""
        return zero_state(batch_shape, self.hidden_size, dtype)

    def step(
        self,
        params: Weights,
        state: State,
        x: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        dropout_mask: jax.Array | None = None,
    ) -> tuple[State, jax.Array]:
        """Takes one step on `x [..., D]`, and returns the new state and its h. See `Cell.step`.

        `dropout_mask`, shaped like h, multiplies the h that enters the recurrent matmul. `run`
        draws it for `recurrent_dropout`, so a subclass that overrides `step` should pass it on.
        """
        params, state, x, dtype = step_arguments(self, GatedCell, params, state, x, dtype)
        from_input = add_bias(params, matmul(x, params["input_kernel"], dtype))
        from_hidden = matmul(entering(state, dropout_mask), params["recurrent_kernel"], dtype)
        new_state = apply_gates(self, params, state, from_input, from_hidden)
        return step_result(self, GatedCell, new_state, state, dtype)

    def _init_mixing_params(self, key: jax.Array) -> Weights:
        """The parameters of options that mix units."""
        return {}

    def _draw(self, initializer: str, key: jax.Array, shape: Shape) -> jax.Array:
        """What the initializer in this field draws, in float32."""
        label, drawn = f"{initializer}()", getattr(self, initializer)(key, shape, jnp.float32)
        if not isinstance(drawn := unbox(drawn), _checks.AnyArray):
            raise TypeError(f"{label} must return an array, not {_checks.describe(drawn)}.")
        _checks.shape(label, drawn, shape, f"was asked for {shape}", "Return that shape.")
        return jnp.asarray(drawn, jnp.float32)

    def _checked_unit_params(self, unit_params: Weights) -> Weights:
        method = f"{type(self).__name__}.init_unit_params()"
        if not isinstance(unit_params, dict):
            raise TypeError(f"{method} must return a dict, not {_checks.describe(unit_params)}.")
        unit_params = {name: unbox(value) for name, value in unit_params.items()}
        for name, value in unit_params.items():
            if name in MATMUL_PARAMS:
                raise ValueError(f"{method} returned {name!r}, a name that is taken. Rename it.")
            label = f"{method}[{name!r}]"
            because = f"the cell has {self.hidden_size} units"
            _checks.shape(label, _checks.floats(label, value), (self.hidden_size,), because)
        return unit_params


def _has_weights(function: Any) -> bool:
    """Whether this is a module such as `nnx.PReLU`, or a method of one.

    Traced weights don't count: a cell that is made inside the loss passes gradients on to them.
    """
    leaves = jax.tree.leaves(getattr(function, "__self__", function)) if callable(function) else []
    return any(
        isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and is_float(leaf)
        for leaf in leaves
    )


def apply_gates(
    cell: GatedCell, params: Weights, state: State, from_input: jax.Array, from_hidden: jax.Array
) -> State:
    """`cell.gates`, given the products of all the gates side by side, `[..., G·H]`."""
    inputs = tuple(jnp.split(from_input, cell.num_gates, axis=-1))
    hiddens = tuple(jnp.split(from_hidden, cell.num_gates, axis=-1))
    return cell.gates(unit_params_like(inputs[0], params), state, inputs, hiddens)


def step_result(
    cell: GatedCell, base: Any, new_state: State, state: State, dtype: DTypeLike
) -> tuple[State, jax.Array]:
    """What `base.step` returns: the state that `gates` made, once it is checked, and its h."""
    if not overrides_step(cell, base):
        new_state = checked_result(f"{type(cell).__name__}.gates()", new_state, state)
    return new_state, hidden_of(new_state).astype(dtype)


def unit_params_like(block: jax.Array, params: Weights) -> Weights:
    """The parameters that `gates` is given. Those with one value a unit are shaped like `block`."""
    return {
        name: per_unit(value, block) if value.shape == block.shape[-1:] else value
        for name, value in params.items()
        if name not in MATMUL_PARAMS
    }


def entering(state: State, dropout_mask: jax.Array | None) -> jax.Array:
    """The h that enters the recurrent matmul."""
    h = hidden_of(state)
    return h if dropout_mask is None else h * jax.lax.broadcast_to_rank(dropout_mask, h.ndim)


def hidden_of(state: State) -> jax.Array:
    """The h of a gated cell's state."""
    if isinstance(state, jax.Array):
        return state
    if not hasattr(state, "h"):
        raise TypeError(
            "A GatedCell's state must be an array or a pytree dataclass with a field h, "
            f"but is {_checks.describe(state)}."
        )
    return state.h


def add_bias(params: Weights, product: jax.Array) -> jax.Array:
    """Adds the bias, if there is one."""
    return product + per_unit(params["bias"], product) if "bias" in params else product


def zero_state(batch_shape: Shape, size: int, dtype: DTypeLike) -> jax.Array:
    """Zeros, `[*batch_shape, size]`."""
    shape = (*_checks.batch_shape("batch_shape", batch_shape), size)
    return jnp.zeros(shape, _checks.float_type("dtype", dtype))
