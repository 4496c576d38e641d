"""Subclasses of the built-in cells, as they could be written for version 0.1.0."""

import copy
import dataclasses

import pytest

import jrnn
from tests.recurrence import reference
from tests.recurrence.helpers import normal, random_params
from tests.support import assert_close

XS = normal(2, 5, 3)

each_cell = pytest.mark.parametrize(
    ("base", "options"),
    [
        (jrnn.LSTMCell, {"hidden_size": 4, "layer_norm": True, "projection_size": 2}),
        (jrnn.GRUCell, {"hidden_size": 4, "layer_norm": True, "reset_after": False}),
        # Wide enough for scan to ask whether the step is just two matmuls and the gates.
        pytest.param(jrnn.GRUCell, {"hidden_size": 64, "layer_norm": True}, marks=pytest.mark.slow),
    ],
)


class Doubling(jrnn.GatedCell):
    """A mixin for any gated cell."""

    def step(self, params, state, x, *, dtype=None):
        state, y = super().step(params, state, x, dtype=dtype)
        return state, 2 * y


def run_beside_reference(cell, built_in):
    params = random_params(built_in, 3)
    return jrnn.run(cell, params, XS, implementation="scan"), reference.run(built_in, params, XS)


@each_cell
def test_a_step_that_calls_the_step_of_gated_cell_by_name(base, options):
    class Direct(base):
        def step(self, params, state, x, *, dtype=None):
            return jrnn.GatedCell.step(self, params, state, x, dtype=dtype)

    assert_close(*run_beside_reference(Direct(**options), base(**options)))


@each_cell
def test_a_mixin_that_is_listed_after_the_cell(base, options):
    class Mixed(base, Doubling):
        pass

    result, (state, ys) = run_beside_reference(Mixed(**options), base(**options))
    assert_close(result, (state, 2 * ys))


@pytest.mark.parametrize("base", [jrnn.LSTMCell, jrnn.GRUCell])
def test_names_of_the_optional_keywords_stay_free_for_a_subclass(base):
    @dataclasses.dataclass(frozen=True)
    class Own(base):
        extras: float = 2.0
        context: float = 3.0

        def step(self, params, state, x, context=None, dropout_mask=None, **options):
            assert (context, dropout_mask, list(options)) == (None, None, ["dtype"])
            state, y = super().step(params, state, x, **options)
            return [state, self.extras * y + self.context]

    result, (state, ys) = run_beside_reference(Own(4), base(4))
    assert_close(result, (state, 2 * ys + 3))


@pytest.mark.parametrize("base", [jrnn.LSTMCell, jrnn.GRUCell])
@pytest.mark.parametrize("name", ["state_activation", "gate_activation"])
def test_a_subclass_keeps_its_own_activation(base, name):
    cell = type("WithMethod", (base,), {name: lambda self, x: self.hidden_size * x})(4)
    assert getattr(cell, name)(1) == 4
    assert getattr(copy.copy(cell), name)(1) == 4  # by way of __setstate__, as a pickle is opened
    assert getattr(dataclasses.replace(cell, hidden_size=5), name)(1) == 5
    assert getattr(dataclasses.replace(cell, **{name: abs}), name) is abs

    with_field = dataclasses.make_dataclass("WithField", [(name, str)], bases=(base,), frozen=True)
    assert getattr(with_field(4, "relu"), name) == "relu"

    with_slots = dataclasses.make_dataclass("WithSlots", [], bases=(base,), frozen=True, slots=True)
    assert getattr(with_slots(4), name) is getattr(base(4), name)
