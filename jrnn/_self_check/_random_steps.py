"""Cells whose step is a random program of all that the kernels take."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrnn._self_check._general_operations import CHOOSING, GENERAL
from jrnn.cells import Cell
from jrnn.cells._precision import state_type

SIDE_INPUTS = 3  # the features of a step's extras, and of its context


@jax.custom_vjp
def _tamed(x: jax.Array) -> jax.Array:
    """The identity, with a derivative that isn't linear."""
    return x


_tamed.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.tanh(cotangent),))

_SMOOTH: list[Callable[..., jax.Array]] = [
    *(jnp.tanh, jax.nn.sigmoid, jnp.sin, jax.nn.softplus, jax.nn.silu, _tamed),
    lambda x: 1 - x,
]
_BRANCHING: list[Callable[..., jax.Array]] = [
    *(jax.nn.relu, jnp.abs, jax.nn.leaky_relu),
    lambda x: jnp.clip(x, -0.5, 0.7),
]
_BINARY: list[Callable[..., jax.Array]] = [
    *(jnp.add, jnp.subtract),
    lambda a, b: a * jnp.tanh(b),
    lambda a, b: a / (2 + b * b),
]


@dataclasses.dataclass(frozen=True)
class RandomCell(Cell):
    """Its state has a part of each width and a count of steps, and its output is two arrays.

    Attributes:
        branches: Whether it may choose by a float's value. Only exact products are sure to leave
            such a choice as it is.
        mixes: Whether units may meet in products, reductions and shifts.
        kind: "plain"; "general", which also indexes, attends, solves, samples and the like;
            "gated", which has a product of its state even if nothing else mixes; or "affine", whose
            step is affine in its state, and which has no count.
    """

    seed: int
    widths: tuple[int, ...]
    branches: bool
    mixes: bool = True
    operations: int = 7
    kind: str = "plain"

    def init(self, key: jax.Array, input_size: int, *, dtype: DTypeLike = jnp.float32) -> Any:
        """Zeros, in the shapes that the program asks for."""
        program = _Program(self, None, jnp.float32)
        inputs = [jnp.zeros((1, width)) for width in (input_size, SIDE_INPUTS, SIDE_INPUTS)]
        jax.eval_shape(program.step, self.initial_state((1,)), *inputs)
        return {name: jnp.zeros(shape, dtype) for name, shape in program.shapes.items()}

    def initial_state(self, batch_shape: Any, *, dtype: DTypeLike = jnp.float32) -> Any:
        parts = [jnp.zeros((*batch_shape, width), dtype) for width in self.widths]
        count = jnp.zeros((*batch_shape, self.widths[0]), jnp.int32)
        return parts, None if self.kind == "affine" else count

    def step(
        self,
        params: Any,
        state: Any,
        x: Any,
        *,
        dtype: Any = None,
        extras: Any = None,
        context: Any = None,
    ) -> Any:
        return _Program(self, params, dtype).step(state, x, extras, context)


class _Program:
    """Draws operations, and applies them to a growing list of arrays `[B, width]`."""

    def __init__(self, cell: RandomCell, params: Any, dtype: DTypeLike) -> None:
        self.cell, self.params, self.dtype = cell, params, dtype
        self.random = np.random.default_rng(cell.seed)
        self.shapes: dict[str, tuple[int, ...]] = {}

    def step(self, state: Any, x: jax.Array, extras: jax.Array, context: jax.Array) -> Any:
        (parts, count), widths = state, self.cell.widths
        x = x.astype(state_type(self.dtype))
        self.inputs = [context, extras, jnp.cumsum(x, -1) / x.shape[-1], x]
        if count is None:
            return self.affine_step(parts, x)
        self.count, self.context = count, context
        self.values = [*self.inputs * self.cell.mixes, *parts]
        for _ in range(self.cell.operations):
            self.values.append(self.draw(self.pick([*self.values[-1:] * 3, *parts, x])))

        feeds_back = self.cell.mixes or self.cell.kind == "gated"
        drivers = jnp.concatenate([x, parts[0], self.values[-1]], -1) if feeds_back else x
        first = self.product(drivers, widths[0]) + self.of_width(widths[0]) / 2
        first = jnp.where(count & 2 != 0, first, jnp.where(count & 1 != 0, -first, parts[0]))
        changes = [first, *map(self.of_width, widths[1:])]
        parts = [jnp.tanh(part / 2 + change) for part, change in zip(parts, changes, strict=True)]
        return (parts, count + 1), (parts[0], self.pick(self.values))

    def affine_step(self, parts: list[jax.Array], x: jax.Array) -> Any:
        """The parts are all as wide, and each may feed the next."""

        def drive() -> jax.Array:
            return self.product(self.pick(self.inputs), parts[0].shape[-1])

        gains = [self.pick([jnp.tanh, jax.nn.sigmoid])(drive()) / len(parts) for _ in parts]
        fed = [jnp.where(x[:, :1] > 1, 0, part) / 3 for part in parts[1:]] + [0]
        parts = [a * part - b + drive() for a, part, b in zip(gains, parts, fed, strict=True)]
        return (parts, None), (parts[0], self.unary(parts[-1]))

    def draw(self, x: jax.Array) -> jax.Array:
        width, widths = x.shape[-1], [*self.cell.widths, 2 * self.cell.widths[0], 1]
        elementwise = [
            lambda: self.unary(x),
            lambda: self.pick(_BINARY)(x, self.of_width(width)),
            lambda: self.pick(_BINARY)(x, self.of_width(width)),
            lambda: self.pick(_BINARY)(x, self.weights(*self.pick([(), (1, width)]))),
        ]
        mixing = [
            lambda: self.product(x, self.pick(widths)),
            lambda: self.by_block(x),
            lambda: self.moved(x),
            lambda: self.moved(x),
            lambda: self.over_the_row(x),
            lambda: self.over_groups(x),
        ]
        if self.cell.kind == "general" and self.random.random() < 0.5:
            return self.pick(GENERAL + CHOOSING * self.cell.branches)(self, x)
        return self.pick(elementwise + mixing * self.cell.mixes)()

    def pick(self, options: Sequence[Any]) -> Any:
        return options[int(self.random.integers(len(options)))]

    def unary(self, x: jax.Array) -> jax.Array:
        return self.pick(_SMOOTH + _BRANCHING * self.cell.branches)(x)

    def weights(self, *shape: int) -> jax.Array:
        name = f"{len(self.shapes):02}"
        self.shapes[name] = shape
        return jnp.zeros(shape) if self.params is None else self.params[name]

    def of_width(self, width: int) -> jax.Array:
        if alike := [value for value in self.values if value.shape[-1] == width]:
            return self.pick([*alike, self.product(self.pick(self.inputs), width)])
        return self.product(self.pick(self.values if self.cell.mixes else self.inputs), width)

    def multiply(self, subscripts: str, x: jax.Array, weights: Any) -> jax.Array:
        operands = x.astype(self.dtype), jnp.asarray(weights, self.dtype)
        return jnp.einsum(subscripts, *operands, preferred_element_type=state_type(self.dtype))

    def product(self, x: jax.Array, width: int) -> jax.Array:
        inner = x.shape[-1]
        matrix = self.pick(
            [
                lambda: self.weights(inner, width),
                lambda: self.weights(inner, width),
                lambda: jnp.tanh(self.weights(width, inner)).T * min(1, (width / inner) ** 0.5),
                lambda: self.random.normal(size=(inner, width)).astype("f4") / inner,
            ]
        )()
        return self.multiply("bi,io->bo", x, matrix)

    def by_block(self, x: jax.Array) -> jax.Array:
        blocks = self.groups(x)
        matrices = self.weights(*blocks.shape[1:], blocks.shape[-1])
        return self.multiply("bnk,nkj->bnj", blocks, matrices).reshape(x.shape)

    def groups(self, x: jax.Array) -> jax.Array:
        return x.reshape(len(x), max(n for n in (1, 2, 3) if x.shape[-1] % n == 0), -1)

    def moved(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        return self.pick(
            [
                lambda: jnp.concatenate([x, self.pick(self.values)], -1),
                lambda: self.pick(jnp.split(x, [(width + 1) // 2], -1)[: min(2, width)]),
                lambda: x[:, ::-1],
                lambda: x[:, ::2],
                lambda: self.groups(x).mT.reshape(x.shape),
                lambda: jnp.roll(x, 1, -1) + x / 2,
                lambda: jnp.pad(x[:, 1:], [(0, 0), (0, 1)], constant_values=0.5),
                lambda: jnp.tile(x, 2),
            ]
        )()

    def reduce(self, x: jax.Array) -> jax.Array:
        reduction = self.pick([jnp.mean, jnp.var] + [jnp.max, jnp.min] * self.cell.branches)
        return reduction(x, axis=-1, keepdims=True)

    def over_the_row(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        shared = self.pick(
            [
                lambda: self.reduce(x),
                lambda: self.reduce(x),
                lambda: x[:, -1:],
                lambda: (x @ (jnp.arange(width) % 3))[:, None] / width,
            ]
        )()
        return self.pick(_BINARY)(self.pick(self.values), self.unary(shared))

    def over_groups(self, x: jax.Array) -> jax.Array:
        groups = self.pick([self.groups(x), self.groups(x).mT])
        return self.pick(
            [
                lambda: jax.nn.softmax(groups).reshape(x.shape),
                lambda: (groups - self.reduce(groups)).reshape(x.shape),
                lambda: self.reduce(groups)[..., 0],
            ]
        )()
