"""Cells whose step is a random program of all that the kernels are meant to take."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jrnn

UNARY = [jnp.tanh, jax.nn.sigmoid, jnp.sin, jax.nn.softplus, jax.nn.silu, lambda x: 1 - x]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, lambda a, b: a / (2 + b * b)]
CONTEXT = EXTRAS = 3


class Program:
    """Draws operations, and applies them to a growing list of arrays `[B, width]`."""

    def __init__(self, seed, params, values):
        self.random, self.params, self.values = np.random.default_rng(seed), params, values
        self.shapes = {}

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def weights(self, *shape):
        name = f"{len(self.shapes):02}"
        self.shapes[name] = shape
        return jnp.zeros(shape) if self.params is None else self.params[name]

    def product(self, x, width):
        inner, precision = x.shape[-1], self.pick([None, None, "highest"])
        matrix = self.pick(
            [
                lambda: self.weights(inner, width),
                lambda: self.weights(inner, width),
                lambda: jnp.tanh(self.weights(inner, 2) @ self.weights(width, 2).T) / inner,
                lambda: self.random.normal(size=(inner, width)).astype("f4") / inner,
            ]
        )()
        return jnp.dot(x, matrix, precision=precision)

    def of_width(self, width):
        alike = [value for value in self.values if value.shape[-1] == width]
        return self.pick(alike) if alike else self.product(self.pick(self.values), width)

    def by_block(self, x):
        blocks = max(n for n in (1, 2, 3) if x.shape[-1] % n == 0)
        x = x.reshape(len(x), blocks, -1)
        matrices = self.weights(blocks, x.shape[-1], x.shape[-1]) / x.shape[-1]
        return jnp.einsum("bnk,nkj->bnj", x, matrices).reshape(len(x), -1)

    def moved(self, x):
        width = x.shape[-1]
        return self.pick(
            [
                lambda: jnp.concatenate([x, self.pick(self.values)], -1),
                lambda: self.pick(jnp.split(x, [(width + 1) // 2], -1)[: min(2, width)]),
                lambda: x[:, ::-1],
                lambda: x[:, ::2],
                lambda: x.reshape(len(x), 2 - width % 2, -1).mT.reshape(x.shape),
                lambda: jnp.roll(x, 1, -1),
            ]
        )()

    def over_the_row(self, x):
        reduce = self.pick([jnp.mean, jnp.mean, jnp.max, jnp.min, jnp.var])
        shared = self.pick([reduce(x, axis=-1, keepdims=True)] * 3 + [x[:, -1:]])
        return self.pick(BINARY)(self.pick(self.values), self.pick(UNARY)(shared))

    def add_value(self, widths):
        x = self.pick(self.values[-3:])
        width = x.shape[-1]
        operation = self.pick(
            [
                lambda: self.pick(UNARY)(x),
                lambda: self.pick(BINARY)(x, self.of_width(width)),
                lambda: self.pick(BINARY)(x, self.of_width(width)),
                lambda: self.pick(BINARY)(x, self.weights(*self.pick([(), (width,)]))),
                lambda: self.product(x, self.pick(widths)),
                lambda: self.product(x, self.pick(widths)),
                lambda: self.by_block(x),
                lambda: self.moved(x),
                lambda: self.over_the_row(x),
            ]
        )
        self.values.append(operation())


@dataclasses.dataclass(frozen=True)
class RandomCell(jrnn.Cell):
    """Its state has a part of each width, and its output is two arrays."""

    seed: int
    widths: tuple
    operations: int = 8

    output_size = 1

    def init(self, key, input_size, *, dtype=jnp.float32):
        inputs = [jnp.zeros((1, width)) for width in (input_size, EXTRAS, CONTEXT)]
        program, _ = self._run(None, self.initial_state((1,)), *inputs)
        return {name: jnp.zeros(shape, dtype) for name, shape in program.shapes.items()}

    def initial_state(self, batch_shape, *, dtype=jnp.float32):
        return tuple(jnp.zeros((*batch_shape, width), dtype) for width in self.widths)

    def step(self, params, state, x, *, extras, context):
        return self._run(params, state, x, extras, context)[1]

    def _run(self, params, state, x, extras, context):
        program = Program(self.seed, params, [context, extras, jnp.cumsum(x, -1), x, *state])
        for _ in range(self.operations):
            program.add_value([*self.widths, 2 * self.widths[0], 1])
        last = program.values[-1]
        driven = program.product(jnp.concatenate([x, last], -1), self.widths[0])
        new = [driven] + [program.of_width(width) for width in self.widths[1:]]
        state = tuple(jnp.tanh(part / 2 + change) for part, change in zip(state, new, strict=True))
        return program, (state, (state[0], program.pick(program.values)))
