"""A cell runs its own equations, whatever ran before it, and is traced as `jax.jit` would."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from tests.recurrence.helpers import normal, random_params
from tests.support import assert_close

XS = normal(2, 1, 3)
PARAMS = random_params(jrnn.ElmanCell(4), 3)


class Filling(jrnn.GatedCell):
    """Its output is what `fill` returns."""

    num_gates = 1

    def fill(self):
        return self.value

    def gates(self, unit_params, state, from_input, from_hidden):
        return jnp.full_like(state, self.fill())


@dataclasses.dataclass(frozen=True)
class Uncompared(Filling):
    value: Any = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Slotted(Filling):
    value: Any


@dataclasses.dataclass(frozen=True)
class Derived(Filling):
    source: dataclasses.InitVar[float]

    def __post_init__(self, source):
        object.__setattr__(self, "value", source)


class AlwaysEqual(Filling):
    def __init__(self, hidden_size, value):
        super().__init__(hidden_size)
        self.value = value

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


@dataclasses.dataclass(frozen=True)
class Options:
    value: float = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Reading(Filling):
    read: Any
    value: Any = dataclasses.field(compare=False)

    def fill(self):
        return self.read(self.value)


def output(cell, implementation, xs=XS, **options):
    _, ys = jrnn.run(cell, PARAMS, xs, implementation=implementation, **options)
    return float(ys[0, 0, 0])


def test_cells_that_differ_only_in_an_uncompared_array_run_their_own_equations(implementation):
    cells = [Uncompared(4, np.full(4, value, "f4")) for value in (1, 2)]
    assert [output(cell, implementation) for cell in cells] == [1, 2]


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (Uncompared, jnp.float32, np.float32),
        (Slotted, float, float),
        (Derived, float, float),
        (AlwaysEqual, float, float),
    ],
)
def test_no_equality_of_a_subclass_confuses_two_cells(make, first, second):
    assert [output(make(4, first(1)), "scan"), output(make(4, second(2)), "scan")] == [1, 2]


@pytest.mark.parametrize(
    ("read", "values"),
    [
        (lambda value: len(repr(value)), [1, 1.0, True]),
        (lambda value: np.copysign(1, value[0]), [(0.0,), (-0.0,)]),
        (lambda value: value["a"][0], [{"a": [1]}, {"a": [2]}]),
        (lambda value: value.value, [Options(1), Options(2)]),
    ],
)
def test_values_that_python_takes_for_equal_are_told_apart(read, values):
    assert [output(Reading(4, read, value), "scan") for value in values] == list(map(read, values))


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(Uncompared, 4),
        functools.partial(Slotted, 4),
        functools.partial(Derived, 4),
        lambda value: Uncompared(4, np.full(4, value, "f4")),
        lambda value: Reading(4, operator.attrgetter("value"), Options(value)),
        lambda value: jrnn.AllStates(Uncompared(4, value)),
    ],
    ids=["uncompared", "slots", "derived", "array", "nested", "wrapped"],
)
def test_a_users_jit_tells_static_cells_apart(make):
    @functools.partial(jax.jit, static_argnums=0)
    def first_output(cell):
        return cell.step(PARAMS, cell.initial_state((2,)), XS[:, 0])[1][0, 0]

    assert [float(first_output(make(value))) for value in (1.0, 2.0, 1.0)] == [1, 2, 1]


@pytest.mark.parametrize("options", [{}, {"eq": False}, {"unsafe_hash": True}, {"slots": True}])
def test_cells_made_alike_are_equal_however_they_are_decorated(options):
    @dataclasses.dataclass(frozen=True, **options)
    class Decorated(Filling):
        value: float = dataclasses.field(compare=False)

    assert len({Decorated(4, 1.0), Decorated(4, 1.0), Decorated(4, 2.0)}) == 2


def test_two_directions_that_only_seem_equal_are_both_run():
    layer = jrnn.Bidirectional(Uncompared(4, 1.0), backward=Uncompared(4, 2.0))
    _, ys = jrnn.run(layer, (PARAMS, PARAMS), XS, implementation="scan")
    assert ys[0, 0].tolist() == [1] * 4 + [2] * 4


def test_shapes_are_checked_against_the_cell_itself():
    for size in (4, 5):
        cell = AlwaysEqual(size, 1.0)
        arguments = random_params(jrnn.ElmanCell(size), 3), cell.initial_state((2,)), XS[:, 0]
        assert jax.eval_shape(cell.step, *arguments)[1].shape == (2, size)


def test_a_cell_may_hold_a_traced_value_or_itself():
    def run(value):
        holder = [value]
        cell = Reading(4, lambda holder: holder[0], holder)
        holder.append(cell)
        return jrnn.run(cell, PARAMS, XS, implementation="scan")[1].sum()

    assert jax.grad(run)(1.0) == 8


def test_cells_made_alike_share_a_trace(implementation):
    calls = []

    def read(value):
        calls.append(value)
        return value

    output(Reading(4, read, np.ones(4, "f4")), implementation)
    calls.clear()
    assert output(Reading(4, read, np.ones(4, "f4")), implementation) == 1
    assert not calls


def test_a_global_is_read_again_when_jit_would_read_it(implementation):
    settings = {"value": 1.0}
    cell = Reading(4, lambda _: settings["value"], None)
    assert output(cell, implementation) == 1
    settings["value"] = 2.0
    assert output(cell, implementation) == 1
    assert output(cell, implementation, reverse=True) == 2


@pytest.mark.slow  # all the tests that follow must compile again
def test_clear_caches_forgets_a_cell(kernels):
    settings = {"value": 1.0}
    cell = Reading(4, lambda _: settings["value"], None)
    assert [output(cell, name) for name in ("scan", "pallas")] == [1, 1]
    settings["value"] = 2.0
    jax.clear_caches()
    assert [output(cell, name) for name in ("scan", "pallas")] == [2, 2]


def test_a_user_context_reaches_the_gradient(implementation):
    slope = jax.make_user_context(default_value=1.0)
    cell = jrnn.ElmanCell(4, activation=lambda x: slope.value * x)

    def total(xs):
        return jrnn.run(cell, PARAMS, xs, implementation=implementation)[1].sum()

    plain = jax.grad(total)(XS)
    with slope(2.0):
        _, pull_back = jax.vjp(total, XS)
    assert_close(pull_back(1.0)[0], 2 * plain)
