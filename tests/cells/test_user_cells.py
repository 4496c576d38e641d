"""Cells that users write: which engine they get, and what they are told when they slip."""

import copy
import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from tests.recurrence import reference
from tests.recurrence.helpers import DirectionCell, MinimalCell, TraceCell, normal, random_params
from tests.support import assert_close

XS = normal(2, 5, 3)


def decision(cell):
    (only,) = jrnn.explain(jrnn.run, cell, random_params(cell, 3), XS)
    return only


@dataclasses.dataclass
class Unregistered:
    h: jax.Array


class Doubled(jrnn.ElmanCell):
    def step(self, params, state, x, *, dtype=None):
        state, y = super().step(params, state, x, dtype=dtype)
        return state, 2 * y


def test_subclasses_are_frozen_and_compare_by_class_and_fields():
    assert len({MinimalCell(4), MinimalCell(4), MinimalCell(5), jrnn.ElmanCell(4)}) == 3
    assert len({TraceCell(4), TraceCell(4, 0.5), TraceCell(4, decay=0.1)}) == 2
    assert dataclasses.replace(MinimalCell(4), use_bias=False) == MinimalCell(4, use_bias=False)
    with pytest.raises(AttributeError):
        MinimalCell(4).hidden_size = 5


def test_a_cell_prints_its_own_options_and_no_addresses():
    assert repr(TraceCell(4, decay=0.1)) == "TraceCell(hidden_size=4, decay=0.1)"
    assert "0x" not in repr(jrnn.ElmanCell(4, activation=functools.partial(jax.nn.gelu)))

    class Named(MinimalCell):
        def __repr__(self):
            return "mine"

    assert repr(dataclasses.dataclass(frozen=True)(type("Child", (Named,), {}))(4)) == "mine"


def test_attributes_set_under_a_decorated_parent_tell_cells_apart():
    class Scaled(TraceCell):
        def __init__(self, hidden_size, scale):
            super().__init__(hidden_size)
            self.scale = scale

    assert len({Scaled(4, 1.0), Scaled(4, 1.0), Scaled(4, 2.0)}) == 2


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_layer_equals_it(clone):
    cells = [jrnn.ElmanCell(4), jrnn.ElmanCell(4, activation=jax.nn.relu), TraceCell(4)]
    for layer in (*cells, DirectionCell(4), jrnn.Stack(cells)):
        assert clone(layer) == layer


def test_dtype_may_be_a_required_argument():
    class Strict(MinimalCell):
        def init(self, key, input_size, dtype):
            return super().init(key, input_size, dtype=dtype)

        def initial_state(self, batch_shape, dtype):
            return super().initial_state(batch_shape, dtype=dtype)

    params = random_params(MinimalCell(4), 3)
    state, _ = jax.eval_shape(lambda: jrnn.run(Strict(4), params, XS, implementation="scan"))
    assert state.shape == (2, 4)


def test_unit_params_are_kept_in_params():
    shapes = {name: value.shape for name, value in random_params(TraceCell(4), 3).items()}
    assert shapes == {
        "input_kernel": (3, 8),
        "recurrent_kernel": (4, 8),
        "bias": (8,),
        "gain": (4,),
    }


@pytest.mark.parametrize(
    "cell",
    [
        MinimalCell(4),
        TraceCell(4),
        Doubled(4),
        DirectionCell(4),
        jrnn.LSTMCell(4, projection_size=2, layer_norm=True),
        jrnn.GRUCell(4, reset_after=False, layer_norm=True),
        jrnn.LMUCell(4, order=2, theta=5),
        jrnn.SLSTMCell(4, num_heads=2),
        jrnn.AllStates(jrnn.MinGRUCell(4)),
    ],
    ids=lambda cell: type(cell).__name__,
)
def test_a_cell_gets_the_kernel(cell, kernels):
    assert decision(cell).implementation == "pallas"


def test_a_gated_cell_that_loses_the_kernel_says_why(kernels):
    cell, reason = jrnn.ElmanCell(4, activation=jax.lax.lgamma), "uses `lgamma`"
    assert reason in decision(cell).reason
    params = random_params(cell, 3)
    with pytest.warns(jrnn.FallbackWarning, match=reason):
        jax.eval_shape(lambda: jrnn.run(cell, params, XS))
    with pytest.raises(jrnn.UnsupportedError, match=reason):
        jrnn.run(cell, params, XS, implementation="pallas")


def test_a_cell_of_any_class_that_takes_scan_warns(kernels):
    class Unfusable(DirectionCell):
        def step(self, params, state, x):
            return super().step(params, jax.lax.lgamma(state), x)

    assert "uses `lgamma`" in decision(Unfusable(4)).reason
    with pytest.warns(jrnn.FallbackWarning, match=r"`lgamma` \(test_user_cells.py:\d+\)"):
        jax.eval_shape(lambda: jrnn.run(Unfusable(4), random_params(Unfusable(4), 3), XS))


def test_an_overridden_step_is_what_runs():
    params = random_params(Doubled(4), 3)
    state, ys = reference.run(jrnn.ElmanCell(4), params, XS)
    assert_close(jrnn.run(Doubled(4), params, XS, implementation="scan"), (state, 2 * ys))


@pytest.mark.parametrize(
    ("base", "options"),
    [
        (jrnn.LSTMCell, {"layer_norm": True, "projection_size": 2}),
        (jrnn.GRUCell, {"layer_norm": True, "reset_after": False}),
    ],
)
def test_overridden_gates_run_inside_the_options_of_a_built_in_cell(base, options):
    class Shifted(base):
        def gates(self, unit_params, state, from_input, from_hidden):
            return super().gates(
                unit_params, state, (*from_input[:-1], from_input[-1] + 1), from_hidden
            )

    cell = base(4, **options)
    params = random_params(cell, 3)
    shifted = params | {"bias": params["bias"] + np.repeat(np.eye(cell.num_gates)[-1], 4)}
    result = jrnn.run(Shifted(4, **options), params, XS, implementation="scan")
    assert_close(result, reference.run(cell, shifted, XS))


def test_recurrent_dropout_is_not_silently_lost_in_an_overridden_step():
    cell, key = Doubled(4, recurrent_dropout=0.5), jax.random.key(0)
    with pytest.raises(ValueError, match="recurrent_dropout can't reach"):
        jrnn.run(cell, random_params(cell, 3), XS, dropout_key=key, implementation="scan")


def test_an_initializer_may_use_numpy():
    def spectral(key, shape, dtype):
        matrix = np.asarray(jax.random.uniform(key, shape, dtype))
        return matrix / np.abs(np.linalg.eigvals(matrix)).max()

    cell = jrnn.ElmanCell(4, kernel_init=jax.nn.initializers.ones, recurrent_kernel_init=spectral)
    params = cell.init(jax.random.key(0), 3)
    result = jax.jit(lambda xs: jrnn.run(cell, params, xs, implementation="scan"))(XS)
    assert_close(result, reference.run(cell, params, XS))


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"num_gates": None}, TypeError, "Faulty.num_gates must be an integer"),
        ({"gates": lambda self, p, s, x, h: (s, s)}, TypeError, r"gates\(\) must be an array"),
        ({"gates": lambda self, p, s, x, h: s[:, :1]}, jrnn.ShapeError, r"gates\(\) has shape"),
        ({"step": lambda self, p, s, x: s}, TypeError, r"step\(\) must be a tuple of 2"),
        ({"step": lambda self, p, s, x: (s, x)}, jrnn.ShapeError, r"step\(\)\[1\] has shape"),
        ({"init_unit_params": lambda *_: {"bias": jnp.ones(4)}}, ValueError, "name that is taken"),
        ({"init_unit_params": lambda *_: {"a": jnp.ones(3)}}, jrnn.ShapeError, "has 4 units"),
        ({"initial_state": lambda *_: jnp.ones(4)}, jrnn.ShapeError, "begin with the batch shape"),
        ({"initial_state": lambda *_: (jnp.ones((2, 4)),)}, TypeError, "with a field h"),
        ({"initial_state": lambda *_: Unregistered(XS)}, TypeError, "register_dataclass"),
    ],
)
def test_a_faulty_cell_is_told_what_is_wrong(members, error, message):
    def attempt():
        cell = type("Faulty", (MinimalCell,), members)(4)
        return jrnn.run(cell, cell.init(jax.random.key(0), 3), XS, implementation="scan")

    with pytest.raises(error, match=message):
        jax.eval_shape(attempt)
