"""A layer read in both directions."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn._errors import ShapeError
from jrnn.cells._layer import Layer, Output, Params, State, build, checked_layer
from jrnn.recurrence._rows import side_by_side


def _mean(forward: jax.Array, backward: jax.Array) -> jax.Array:
    if not jnp.issubdtype(forward.dtype, jnp.inexact):
        forward, backward = forward.astype(jnp.float32), backward.astype(jnp.float32)
    return (forward + backward) / 2


MERGES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "concat": side_by_side,
    "sum": jnp.add,
    "mean": _mean,
    "mul": jnp.multiply,
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bidirectional(Layer):
    """Reads a sequence first to last and last to first, and merges the outputs step by step.

    Each direction has its own weights. Parameters and states are `(forward, backward)`. Outputs
    that are pytrees are merged leaf by leaf, and `"concat"` makes `[B, T, 2]` of leaves `[B, T]`.

    Attributes:
        cell: The forward cell, or any other layer.
        merge: `"concat"` (forward first), `"sum"`, `"mean"` or `"mul"`.
        backward: The backward cell, if it differs from `cell`.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> layer = jrnn.Bidirectional(jrnn.GRUCell(8))
        >>> params = layer.init(jax.random.key(0), 3)
        >>> (forward, backward), ys = jrnn.run(layer, params, jnp.ones((2, 5, 3)), lengths=[5, 2])
        >>> backward.shape, ys.shape
        ((2, 8), (2, 5, 16))
    """

    cell: Layer
    _: dataclasses.KW_ONLY
    merge: str = "concat"
    backward: Layer | None = None

    def __post_init__(self) -> None:
        self._check_field("cell", checked_layer)
        if self.backward is not None:
            self._check_field("backward", checked_layer)
        _checks.option("merge", self.merge, MERGES)
        with contextlib.suppress(NotImplementedError):  # a pytree of outputs needs no output_size
            forward, backward = (layer.output_size for layer in self._directions)
            if self.merge != "concat" and forward != backward:
                raise ShapeError(
                    f"merge={self.merge!r} needs equal output sizes, but cell has {forward} and "
                    f"backward has {backward}. Use merge='concat'."
                )

    @property
    def _directions(self) -> tuple[Layer, Layer]:
        return self.cell, self.cell if self.backward is None else self.backward

    @property
    def output_size(self) -> int:
        """The size of the merged outputs."""
        forward, backward = (layer.output_size for layer in self._directions)
        return forward + backward if self.merge == "concat" else forward

    def init(
        self, key: jax.Array, input_size: int, *, dtype: DTypeLike = jnp.float32
    ) -> tuple[Params, ...]:
        """Draws each direction's parameters, for inputs `[..., input_size]`."""
        keys = jax.random.split(_checks.random_key("key", key))
        return tuple(
            build(layer.init, layer_key, input_size, dtype=dtype)
            for layer, layer_key in zip(self._directions, keys, strict=True)
        )

    def initial_state(
        self, batch_shape: Shape, *, dtype: DTypeLike = jnp.float32
    ) -> tuple[State, ...]:
        """Each direction's initial state."""
        return tuple(
            build(layer.initial_state, batch_shape, dtype=dtype) for layer in self._directions
        )

    def _takes(self, keyword: str) -> bool:
        return any(layer._takes(keyword) for layer in self._directions)


def merged(merge: str, forward: Output, backward: Output) -> Output:
    """The two directions' outputs `[B, T, ...]`, merged leaf by leaf."""

    def outline(leaf: jax.Array) -> str:
        sizes = list(map(str, leaf.shape))
        if merge == "concat" and leaf.ndim > 2:
            sizes[-1] = "any"
        return f"[{', '.join(sizes)}]"

    first, second = (jax.tree.map(outline, outputs) for outputs in (forward, backward))
    if jax.tree.flatten(first) != jax.tree.flatten(second):
        raise ShapeError(
            f"merge={merge!r} needs outputs that are laid out alike, but cell gives {first} and "
            f"backward gives {second}."
        )
    return jax.tree.map(MERGES[merge], forward, backward)
