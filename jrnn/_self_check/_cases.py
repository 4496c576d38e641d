"""Seeded random problems for the recurrence's kernels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jrnn
from jrnn._self_check._random_steps import SIDE_INPUTS, RandomCell
from jrnn.cells._precision import state_type

# For each schedule, numbers of units at which it has tilings.
UNITS = {
    "thread": [1, 2, 2],
    "block": [3, 6, 17, 24, 43, 63],
    "cluster": [18, 33, 50, 75, 129],
    "packet": [18, 33, 50, 75, 129],
    "counter": [18, 33, 50, 75, 129],
    "team": [129, 150, 191, 258],
    "step": [5, 18, 131, 300],
}
_TYPES = ["float32", "bfloat16", "float16", "bfloat16", "exact"]
_TIMELINES = [("mask", "resets"), (), ("mask",), ("mask", "resets"), ("resets",), ("lengths",)]
_STEPS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 41, 150]
_INPUTS = 5


@dataclasses.dataclass(frozen=True)
class Case:
    """A call of `jrnn.run`.

    Attributes:
        seed: Of its arrays, and of its choice among the schedule's tilings.
        products: The type of the matmuls, or "exact" for float32 at the highest precision.
        timeline: Which of `lengths`, `mask` and `resets` are given.
        infinite: Whether one number of the inputs or of the state is.
    """

    seed: int
    cell: jrnn.Cell
    schedule: str
    products: str
    batch: int
    steps: int
    timeline: tuple[str, ...]
    reverse: bool = False
    both_ways: bool = False
    infinite: bool = False
    checkpoint_every: int | None = None

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype("float32" if self.products == "exact" else self.products)

    @property
    def wide_type(self) -> np.dtype:
        """That of the arrays, and of the oracle."""
        return state_type(self.dtype)

    @property
    def layer(self) -> Any:
        return jrnn.Bidirectional(self.cell) if self.both_ways else self.cell

    def arguments(self) -> dict[str, Any]:
        """The arrays of the call, by keyword. The padding is finite."""
        random, steps = np.random.default_rng(self.seed), (self.batch, self.steps)

        def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
            """Numbers that the products' type holds exactly."""
            numbers = np.asarray(random.normal(0, scale, shape))
            return numbers.astype(self.dtype).astype(self.wide_type)

        def weights(like: jax.ShapeDtypeStruct) -> np.ndarray:
            inner = like.shape[-2] if like.ndim > 1 else 4
            return normal(*like.shape, scale=0.7 * max(inner, 2) ** -0.5)

        def state(like: jax.ShapeDtypeStruct) -> np.ndarray:
            if like.dtype == jnp.int32:
                return random.integers(0, 4, like.shape, np.int32)
            # An sLSTM divides by a part of its state.
            return 0.25 + np.abs(normal(*like.shape, scale=0.25))

        params = jax.eval_shape(lambda: self.layer.init(jax.random.key(0), _INPUTS))
        states = jax.eval_shape(lambda: self.layer.initial_state((self.batch,)))
        timeline = {
            "lengths": random.integers(0, self.steps + 1, self.batch, np.int32),
            "mask": random.random(steps) < 0.65,
            "resets": random.random(steps) < 0.25,
        }
        arguments = {
            "params": jax.tree.map(weights, params),
            "xs": normal(*steps, _INPUTS),
            "state": jax.tree.map(state, states),
            **{name: timeline[name] for name in self.timeline},
        }
        if "resets" in self.timeline:
            arguments["reset_state"] = jax.tree.map(state, states)
        if isinstance(self.cell, RandomCell):
            arguments["extras"] = normal(*steps, SIDE_INPUTS)
            arguments["context"] = normal(self.batch, SIDE_INPUTS)
        if self.infinite:
            array = jax.tree.leaves(arguments["xs" if random.random() < 0.5 else "state"])[0]
            array.flat[random.integers(array.size)] = random.choice([np.inf, -np.inf])
        return arguments


# Short loops are unrolled, so several steps' masks and resets are in registers at once.
UNROLLED = [
    Case(steps, cell, schedule, products, 9, steps, ("mask", "resets"))
    for cell, schedule, products, lengths in [
        (jrnn.ElmanCell(2), "thread", "bfloat16", (2, 5)),
        (jrnn.GRUCell(2), "thread", "float16", (2,)),
        (jrnn.ElmanCell(43), "block", "bfloat16", (3,)),
    ]
    for steps in lengths
]


def draw(seed: int) -> Case:
    """Even seeds get built-in cells, and odd ones random steps.

    The lists of schedules, types and lengths are taken in turn, and their sizes share no factor,
    so a run of seeds meets each pair of them.
    """
    random = np.random.default_rng(seed)

    def pick(options: Sequence[Any]) -> Any:
        return options[int(random.integers(len(options)))]

    schedule, products = list(UNITS)[seed % len(UNITS)], _TYPES[seed % len(_TYPES)]
    steps, units = _STEPS[seed % len(_STEPS)], pick(UNITS[schedule])
    if seed % 2:
        mixes = schedule != "thread" or random.random() < 0.5
        widths = (units if mixes else pick([7, 70]), *[pick([1, 2, units])] * pick([0, 1]))
        cell: jrnn.Cell = RandomCell(seed, widths, branches=products == "exact", mixes=mixes)
        steps = min(steps, 41)  # such a step may magnify its rounding errors
    else:
        cell = pick(_built_in_cells(units, schedule, products))()
    return Case(
        seed,
        cell,
        schedule,
        products,
        batch=pick([1, 2, 3, 5, 9, 19]),
        steps=steps,
        timeline=pick(_TIMELINES),
        reverse=random.random() < 0.3,
        both_ways=random.random() < 0.2,
        infinite=random.random() < 0.2,
        checkpoint_every=3 if steps > 3 and random.random() < 0.15 else None,
    )


def draw_general(seed: int) -> Case:
    """A random step of the other kinds: every fourth is affine, and runs in chunks."""
    random, case = np.random.default_rng(seed), draw(2 * seed + 1)
    if seed % 4 == 3:
        widths = (int(random.choice([1, 2, 7, 70])),) * int(random.integers(1, 4))
        cell = RandomCell(seed, widths, branches=False, kind="affine")
        steps = case.steps + int(random.choice([16, 40, 600]))
        return dataclasses.replace(case, cell=cell, schedule="chunk", steps=steps)
    widths = tuple(int(random.choice(UNITS[case.schedule][:3])) for _ in range(1 + seed % 2))
    cell = RandomCell(seed, widths, case.products == "exact", operations=5, kind="general")
    return dataclasses.replace(case, cell=cell, steps=min(case.steps, 9))


def draw_many_rows(seed: int) -> Case:
    """A step with one product, and enough rows for several warpgroups."""
    random, case = np.random.default_rng(seed), draw(seed)
    units = int(random.choice([19, 44, 64, 131, 250]))
    cells = [
        *(kind(units) for kind in (jrnn.ElmanCell, jrnn.GRUCell, jrnn.LSTMCell)),
        jrnn.LSTMCell(units, peephole=True),
    ]
    gated = RandomCell(seed, (units,) * int(random.integers(1, 3)), False, False, kind="gated")
    return dataclasses.replace(
        case,
        cell=gated if seed % 2 else cells[seed // 2 % len(cells)],
        schedule="warpgroup",
        products=_TYPES[seed % 3],
        batch=int(random.choice([1, 33, 70, 129, 200, 330])),
        steps=min(case.steps, 41),
    )


def draw_in_float64(seed: int) -> Case:
    """One of the other cases, small enough for products that are written out."""
    case = draw_general(seed // 2) if seed % 2 else draw(seed // 2)
    return dataclasses.replace(case, products="float64", steps=min(case.steps, 41))


def _built_in_cells(units: int, schedule: str, products: str) -> list[Callable[[], jrnn.Cell]]:
    """Those that suit a schedule."""
    plain = [jrnn.ElmanCell, jrnn.ElmanCell, jrnn.GRUCell, jrnn.LSTMCell]
    cells: list[Callable[[], jrnn.Cell]] = [functools.partial(kind, units) for kind in plain]
    cells.append(lambda: jrnn.GRUCell(units, reset_after=False))
    if products == "exact":
        cells.append(lambda: jrnn.ElmanCell(units, activation=jax.nn.relu))
        cells.append(lambda: jrnn.LSTMCell(units, peephole=True, cell_clip=0.6))
    if schedule == "thread":
        return [*cells, lambda: jrnn.MinGRUCell(35 * units)]
    return [
        *cells,
        lambda: jrnn.LSTMCell(units, projection_size=units // 2),
        lambda: jrnn.LSTMCell(max(units, 17), layer_norm=True),
        lambda: jrnn.LMUCell(units, order=9, theta=7.0, memory_size=2),
        lambda: jrnn.SLSTMCell(2 * units, num_heads=2),
    ]
