"""Subclasses of the built-in cells."""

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
        # Wide enough for scan to hoist its products.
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
def test_a_mixin_that_is_listed_before_the_cell(base, options):
    class Mixed(Doubling, base):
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
