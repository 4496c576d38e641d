"""Every arrangement of the scan engine's loop against the plain one, which JAX differentiates."""

import dataclasses
import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType

import jrnn
from jrnn.recurrence import _hoisted, _plan, _scan
from jrnn.recurrence._plan import Plan
from pallas_kernels import target
from tests.cells.papers import PAPERS, random_arguments
from tests.promotion import default_promotion
from tests.recurrence import reference
from tests.recurrence.helpers import (
    MinimalCell,
    TraceCell,
    bits,
    differentiator,
    in_float64,
    normal,
    random_params,
    random_state,
    weighted_sum,
)
from tests.recurrence.python_loop import truth, with_gradients
from tests.support import assert_close, tolerance
from tests.transforms import problems
from tests.transforms.table import TABLE, mesh_of

B, T, D, H = 3, 7, 2, 5
RAGGED = {
    "mask": bits("1101110", "0000000", "0011111"),
    "resets": bits("0010010", "0001000", "1000001"),
}
DROPOUT = {"dropout_key": np.array([0, 7], np.uint32)}
PLAIN, CPU, GPU = Plan(), Plan(hoist=True, by_gate=True), Plan(hoist=True, unroll=2)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def planned(monkeypatch):
    """`planned(cell, plan)` is a cell that no cache has seen. Until the next call, `plan` holds."""

    def planned(cell, plan):
        monkeypatch.setattr(_scan, "plan_for", lambda *_: plan)
        return dataclasses.replace(cell, bias_init=functools.partial(cell.bias_init))

    return planned


def inputs_for(cell):
    return random_params(cell, D), normal(B, T, D), random_state(cell, (B,))


def loss_of(cell, **options):
    return lambda *inputs: weighted_sum(jrnn.run(cell, *inputs, implementation="scan", **options))


def matmuls_in_loops(jaxpr, inside=False):
    own = [eqn for eqn in jaxpr.eqns if inside and eqn.primitive.name == "dot_general"]
    return len(own) + sum(
        matmuls_in_loops(getattr(value, "jaxpr", value), inside or eqn.primitive.name == "scan")
        for eqn in jaxpr.eqns
        for value in eqn.params.values()
        if hasattr(value, "eqns")
    )


@pytest.mark.parametrize(
    ("cell", "plan", "arrays", "options"),
    [
        (jrnn.GRUCell(H, recurrent_dropout=0.3), GPU, RAGGED | DROPOUT, {"reverse": True}),
        (TraceCell(H), CPU, RAGGED, {}),
        slow(jrnn.LSTMCell(H), GPU, {}, {}),
        slow(jrnn.LSTMCell(H, peephole=True, cell_clip=0.8), CPU, RAGGED, {"reverse": True}),
        slow(jrnn.LSTMCell(H, layer_norm=True, projection_size=3), Plan(unroll=2), RAGGED, {}),
        slow(MinimalCell(H), GPU, RAGGED, {"checkpoint_every": 3}),
    ],
)
def test_values_and_gradients(cell, plan, arrays, options, planned):
    inputs, options = inputs_for(cell), options | {"implementation": "scan"}
    truth = in_float64(differentiator(planned(cell, PLAIN), **options), *inputs, **arrays)
    if "dropout_key" not in arrays:
        in_numpy = reference.run(cell, *inputs, reverse="reverse" in options, **arrays)
        assert_close(truth[0], in_numpy, tolerance(jnp.float64))
    result = in_float64(differentiator(planned(cell, plan), **options), *inputs, **arrays)
    assert_close(result, truth, tolerance(jnp.float64))


@pytest.mark.parametrize("plan", [Plan(hoist=True), CPU])
@pytest.mark.parametrize("cell", [jrnn.LSTMCell(H), jrnn.GRUCell(H, use_bias=False)])
def test_each_loop_of_a_gradient_multiplies_only_by_the_recurrent_kernel(cell, plan, planned):
    gradient = jax.make_jaxpr(jax.grad(loss_of(planned(cell, plan)), (0, 1, 2)))(*inputs_for(cell))
    assert matmuls_in_loops(gradient) == 2 * (cell.num_gates if plan.by_gate else 1)


@pytest.mark.parametrize("moved", ["xs", "state", slow("bias"), slow("recurrent_kernel")])
def test_the_gradient_of_one_argument_alone(moved, planned):
    cell = jrnn.ElmanCell(H)
    params, xs, state = inputs_for(cell)

    def gradient(plan):
        def loss(value):
            named = params | {"xs": xs, "state": state} | {moved: value}
            own_params = {name: named[name] for name in params}
            return loss_of(planned(cell, plan))(own_params, named["xs"], named["state"])

        return jax.jit(jax.grad(loss))((params | {"xs": xs, "state": state})[moved])

    assert_close(gradient(CPU), gradient(PLAIN))


@pytest.mark.parametrize(
    "modes", ["rf", slow("rr"), slow("ff"), slow("fr"), slow("rrr"), slow("frf")]
)
def test_higher_derivatives(modes, planned):
    """Along a line through the inputs; each letter is forward or reverse mode, innermost first."""
    cell = jrnn.GRUCell(H)

    def derivative(plan):
        loss = loss_of(planned(cell, plan), mask=RAGGED["mask"])

        def function(distance, inputs):
            return loss(*jax.tree.map(lambda leaf: leaf + distance * jnp.cos(leaf), inputs))

        for mode in modes:
            function = {"f": jax.jacfwd, "r": jax.grad}[mode](function)
        return in_float64(jax.jit(function), 0.1, inputs_for(cell))

    assert_close(derivative(Plan(hoist=True)), derivative(PLAIN), tolerance(jnp.float64))


@pytest.mark.slow
@pytest.mark.parametrize("plan", [CPU, GPU])
@pytest.mark.parametrize(
    "transform", ["vmap_over_weights", "grad_of_shard_map", "explicit_sharding", "auto_sharding"]
)
def test_transforms(transform, plan, planned, monkeypatch):
    row, case = TABLE[transform], problems.problem("run")
    _, arguments, expected = row.build(functools.partial(case.losses, "scan"), case)
    monkeypatch.setattr(
        _hoisted, "MAX_MEMORY_GROWTH", {False: np.inf, True: np.inf}
    )  # the cell may have one gate
    cell = planned(case.losses.args[0], plan)
    function, _, _ = row.build(functools.partial(problems.run_losses, cell, "scan"), case)
    staged = function if hasattr(function, "lower") else jax.jit(function)
    compiled = staged.lower(*arguments).compile()
    assert_close(compiled(*arguments), expected)
    if row.data_parallel and mesh_of(AxisType.Auto).size > 1:
        problems.assert_only_sums_weights(compiled.as_text(), case.weights)


def test_a_gradient_with_symbolic_sizes():
    cell = jrnn.ElmanCell(_plan.MIN_WIDE_UNITS)
    params, xs, _ = inputs_for(cell)
    run = functools.partial(jrnn.run, cell, implementation="scan")
    gradient = jax.jit(jax.grad(lambda *inputs: jnp.sin(run(*inputs)[1]).sum(), (0, 1)))
    open_xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, t, {D}"), xs.dtype)
    exported = jax.export.export(gradient)(params, open_xs)
    assert_close(exported.call(params, xs), gradient(params, xs))


def test_a_float16_cells_weight_gradients_may_pass_the_range_of_float16(planned):
    cell = planned(jrnn.ElmanCell(1, activation=jax.nn.relu, use_bias=False), CPU)
    params = {"input_kernel": np.ones((1, 1), "f"), "recurrent_kernel": np.zeros((1, 1), "f")}

    def loss(params):
        xs = jnp.full((1, 1001, 1), 100.0)
        _, ys = jrnn.run(cell, params, xs, dtype=jnp.float16, implementation="scan")
        return ys.astype(jnp.float32).sum()

    gradients = jax.jit(jax.grad(loss))(params)
    assert gradients["input_kernel"].item() == 100_100
    assert gradients["recurrent_kernel"].item() == 100_000


def test_a_precision_set_inside_a_jitted_function_reaches_its_gradient(planned):
    cell = planned(jrnn.LSTMCell(H), Plan(hoist=True))
    loss = jax.jit(jax.default_matmul_precision("highest")(loss_of(cell)))
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*inputs_for(cell)).as_text()
    matmuls = re.findall(r"stablehlo\.dot_general.*", program)
    assert matmuls
    assert all("HIGHEST" in matmul for matmul in matmuls)


def loop_arrays(jaxpr):
    """For each loop, the sizes of what it stacks."""
    loops = [
        [x.aval.size // T for x in e.outvars if x.aval.shape[:1] == (T,)]
        for e in jaxpr.eqns
        if e.primitive.name == "scan"
    ]
    inner = (loop_arrays(each) for eqn in jaxpr.eqns for each in jaxprs_in_params(eqn.params))
    return loops + [loop for loops in inner for loop in loops]


@pytest.mark.parametrize("plan", [Plan(hoist=True), CPU])
@pytest.mark.parametrize(
    ("cell", "kept", "cotangents"), [(jrnn.LSTMCell(H), 7, 4), (jrnn.GRUCell(H), 5, 4)]
)
def test_a_gate_that_only_adds_its_two_products_keeps_one_array(
    cell, kept, cotangents, plan, planned
):
    """One loop stacks the output, the state and the totals, and the other their cotangents."""
    gradient = jax.make_jaxpr(jax.grad(loss_of(planned(cell, plan)), (0, 1, 2)))(*inputs_for(cell))
    assert [sum(sizes) for sizes in loop_arrays(gradient.jaxpr) if sizes] == [
        kept * B * H,
        cotangents * B * H,
    ]


@pytest.mark.parametrize("plan", [CPU, slow(GPU)])
@pytest.mark.parametrize(
    "name", [name if name == "zoneout" else slow(name) for name in PAPERS if name != "spiking"]
)
def test_a_cell_of_any_class_gets_the_hoisted_loop(name, plan, monkeypatch):
    monkeypatch.setattr(_scan, "plan_for", lambda *_: plan)
    monkeypatch.setattr(_hoisted, "MAX_MEMORY_GROWTH", {False: np.inf, True: np.inf})
    cell = type("Unseen", (PAPERS[name],), {})(H)
    run = functools.partial(
        with_gradients, functools.partial(jrnn.run, cell, implementation="scan")
    )
    arguments = random_arguments(cell, B, T, D)
    with default_promotion():
        assert_close(jax.jit(run)(arguments), truth(cell, arguments))
        loops = 2 * (2 if plan.unroll > 1 else 1)
        products = {"zoneout": 4, "normalised-gru": 1, "entity-aware-lstm": 3, "indrnn": 0}
        products = products.get(name, 2 if name in ("multiplicative", "low-rank") else 1)
        assert matmuls_in_loops(jax.make_jaxpr(run)(arguments)) <= loops * products


# Unusual cells


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Potential:
    v: jax.Array

    @property
    def h(self):
        return jnp.tanh(self.v)


class PotentialCell(jrnn.GatedCell):
    """Its h is computed from its state."""

    num_gates = 1

    def gates(self, unit_params, state, from_input, from_hidden):
        return Potential(state.v / 2 + (from_input[0] + from_hidden[0]))

    def initial_state(self, batch_shape):
        return Potential(jnp.zeros((*batch_shape, self.hidden_size)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Counted:
    h: jax.Array
    count: jax.Array


class CountingCell(jrnn.GatedCell):
    num_gates = 1

    def gates(self, unit_params, state, from_input, from_hidden):
        count = state.count + 1
        return Counted(jnp.tanh(from_input[0] + from_hidden[0]) / count.astype("f"), count)

    def initial_state(self, batch_shape):
        shape = (*batch_shape, self.hidden_size)
        return Counted(jnp.zeros(shape), jnp.zeros(shape, jnp.int32))


@pytest.mark.parametrize(
    "cell",
    [
        jrnn.ElmanCell(H, activation=lambda x: halve_gradient(jnp.tanh(x))),
        PotentialCell(H),
        CountingCell(H),
    ],
    ids=["custom_vjp", "computed h", "integer state"],
)
@pytest.mark.parametrize("plan", [CPU, slow(GPU)])
def test_an_unusual_cell_under_grad_of_vmap(cell, plan, planned):
    def gradient(plan):
        each = jax.vmap(loss_of(planned(cell, plan)), (None, 0))
        return jax.jit(jax.grad(lambda *inputs: each(*inputs).sum()))(*inputs_for(cell)[:2])

    assert_close(gradient(plan), gradient(PLAIN))


def test_the_gradient_of_a_value_that_the_gates_close_over(planned):
    inputs = inputs_for(jrnn.ElmanCell(H))

    def gradient(plan):
        @jax.jit
        def loss(gain):
            cell = jrnn.ElmanCell(H, activation=lambda x: jnp.tanh(gain * x))
            return loss_of(planned(cell, plan))(*inputs)

        return jax.grad(loss)(0.5)

    assert_close(gradient(CPU), gradient(PLAIN))


@pytest.mark.slow
def test_the_gradient_of_a_value_that_the_initial_state_closes_over(planned):
    inputs = inputs_for(jrnn.ElmanCell(H))

    def gradient(plan):
        def loss(start):
            class Cell(jrnn.ElmanCell):
                def initial_state(self, batch_shape):
                    return jnp.full((*batch_shape, H), start)

            return loss_of(planned(Cell(H), plan), resets=RAGGED["resets"])(*inputs)

        return jax.jit(jax.grad(loss))(np.float32(0.5))

    assert_close(gradient(CPU), gradient(PLAIN))


def test_a_custom_rule_gives_the_value_under_differentiation(planned):
    activation = jax.custom_jvp(lambda x: 0 * x)
    activation.defjvp(lambda x, t: (0 * x[0] + 1, t[0]))
    cell = planned(jrnn.ElmanCell(H, activation=activation), CPU)

    def mean(params, xs, state):
        return jrnn.run(cell, params, xs, state, implementation="scan")[1].mean()

    inputs = inputs_for(cell)
    assert (mean(*inputs), jax.value_and_grad(mean)(*inputs)[0]) == pytest.approx((0, 1))


def test_gates_with_no_derivative_still_run(planned):
    cell = jrnn.ElmanCell(H, activation=lambda x: jnp.nextafter(jnp.tanh(x), 0.0))
    inputs = inputs_for(cell)
    result = jrnn.run(planned(cell, CPU), *inputs, implementation="scan")
    assert_close(result, reference.run(jrnn.ElmanCell(H), *inputs))


@pytest.mark.parametrize(
    ("platform", "cell", "steps", "plan"),
    [
        ("cpu", jrnn.LSTMCell(32), 100, PLAIN),
        ("cpu", jrnn.LSTMCell(64), 100, CPU),
        ("cpu", jrnn.LSTMCell(64), 1, PLAIN),
        ("gpu", jrnn.LSTMCell(H), 1001, Plan(hoist=True, unroll=_plan.GPU_UNROLL)),
        ("gpu", jrnn.LSTMCell(H, layer_norm=True), 37, Plan(hoist=True, unroll=4)),
        ("gpu", jrnn.LSTMCell(1024), 100, Plan(hoist=True, unroll=5)),
        ("gpu", jrnn.LSTMCell(H), 10, Plan(hoist=True)),
        ("tpu", jrnn.LSTMCell(H), 100, Plan(hoist=True)),
    ],
)
def test_the_choice_of_plan(platform, cell, steps, plan, monkeypatch):
    monkeypatch.setattr(target, "default_device", lambda: types.SimpleNamespace(platform=platform))
    chosen = []
    monkeypatch.setattr(
        _scan, "plan_for", lambda *given: chosen.append(_plan.plan_for(*given)) or PLAIN
    )
    cell = dataclasses.replace(cell, bias_init=functools.partial(cell.bias_init))  # a new trace
    params = jax.eval_shape(lambda: cell.init(jax.random.key(0), D))
    jax.eval_shape(
        functools.partial(jrnn.run, cell, implementation="scan"), params, normal(B, steps, D)
    )
    assert chosen == [plan]
