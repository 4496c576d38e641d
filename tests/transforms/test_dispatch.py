"""The choice of implementation, the warning when it is the slow one, and `explain`."""

import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jrnn
from jrnn import _dispatch
from pallas_kernels import target
from tests.transforms.table import mesh_of

CELL, UNFUSABLE = jrnn.LSTMCell(4), jrnn.ElmanCell(4, activation=jax.lax.lgamma)
XS = np.ones((2, 5, 3), np.float32)
LABELS = np.ones((2, 1), np.int32)


def abstract_params(layer):
    return jax.eval_shape(lambda: layer.init(jax.random.key(0), 3))


def trace_run(layer, **options):
    jax.eval_shape(lambda params: jrnn.run(layer, params, XS, **options), abstract_params(layer))


def choose(requested=None, reason=None, **options):
    return _dispatch.choose(
        "run", layer=CELL, shape=XS.shape, requested=requested, reason=lambda: reason, **options
    )


@pytest.fixture
def pretend(monkeypatch):
    """Makes the default device look like a GPU, and JAX like some version."""

    def pretend(capability="9.0", version=(0, 11, 2), sms=132):
        device = types.SimpleNamespace(
            platform="gpu",
            compute_capability=capability,
            device_kind="Some GPU",
            core_count=sms,
            shared_memory_per_block_optin=99 * 1024,
        )
        monkeypatch.setattr(target, "default_device", lambda: device)
        monkeypatch.setattr(jax, "__version_info__", version)

    return pretend


@pytest.mark.parametrize("capability", ["7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0"])
@pytest.mark.parametrize("sms", [14, 132])
def test_the_kernel_is_taken_where_it_applies(pretend, capability, sms):
    pretend(capability, sms=sms)
    assert [choose(each) for each in (None, "pallas", "scan")] == ["pallas", "pallas", "scan"]


@pytest.mark.parametrize(
    ("machine", "reason", "message"),
    [
        ({}, "it is too wide", r"LSTMCell\(hidden_size=4\).*it is too wide"),
        ({"capability": "7.0"}, None, "compute capability 7.5 or higher.*Some GPU"),
        ({"capability": "gfx90a"}, None, "need a CUDA GPU"),
        ({"version": (0, 10, 2)}, None, "JAX 0.11.2 or newer"),
    ],
)
def test_on_a_gpu_no_fallback_is_silent(pretend, machine, reason, message):
    pretend(**machine)
    with pytest.warns(jrnn.FallbackWarning, match=message):
        assert choose(None, reason) == "scan"
    with pytest.raises(jrnn.UnsupportedError, match=message):
        choose("pallas", reason)
    assert choose("scan", reason) == "scan"


@pytest.mark.parametrize(
    "cell", [jrnn.LMUCell(4, order=2, theta=3.0), jrnn.MinGRUCell(4), jrnn.SLSTMCell(4)], ids=str
)
def test_a_built_in_cell_that_is_not_gated_warns_too(pretend, cell):
    pretend(capability="7.0")
    with pytest.warns(jrnn.FallbackWarning, match="compute capability 7.5 or higher"):
        trace_run(cell)


def test_scan_that_is_chosen_for_its_speed_gets_no_warning(pretend):
    pretend()
    assert choose(None, _dispatch.NoFallback("scan is faster")) == "scan"


@pytest.mark.parametrize("by_name", [True, False])
def test_the_cpu_takes_scan_without_a_warning(by_name):
    with jax.default_device("cpu" if by_name else jax.devices("cpu")[0]):
        assert choose() == "scan"
        with pytest.raises(jrnn.UnsupportedError, match="default device is a CPU"):
            choose("pallas")


def test_the_environment_can_make_scan_the_default(pretend, monkeypatch):
    pretend()
    monkeypatch.setenv("JRNN_IMPLEMENTATION", "scan")
    assert [choose(), choose(None, "it is too wide"), choose("pallas")] == ["scan"] * 2 + ["pallas"]
    (decision,) = jrnn.explain(jrnn.ctc_loss, XS, LABELS)
    assert decision.reason == "JRNN_IMPLEMENTATION=scan was given"


def test_the_environment_can_demand_the_kernel(pretend, monkeypatch):
    pretend()
    monkeypatch.setenv("JRNN_IMPLEMENTATION", "pallas")
    assert choose("scan") == "scan"
    with pytest.raises(jrnn.UnsupportedError, match=r"JRNN_IMPLEMENTATION=pallas .* too wide"):
        choose(None, "it is too wide")


def test_an_unknown_implementation_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("JRNN_IMPLEMENTATION", "cudnn")
    with pytest.raises(ValueError, match="JRNN_IMPLEMENTATION is 'cudnn'"):
        choose()


def test_an_unknown_implementation_is_refused():
    with pytest.raises(ValueError, match=r"implementation must be.*cudnn"):
        choose("cudnn")


def test_one_cause_gives_one_warning_at_the_callers_line(kernels):
    layer = jrnn.Stack([jrnn.Bidirectional(UNFUSABLE)] * 2)
    for _ in range(2):
        with pytest.warns(jrnn.FallbackWarning, match="`lgamma`") as caught:
            trace_run(layer)
        assert [warning.filename for warning in caught] == [__file__]


def test_a_warning_turned_into_an_error_is_raised_every_time(kernels):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            with pytest.raises(jrnn.FallbackWarning):
                choose(None, "it is too wide")


def test_explain_gives_distinct_decisions_in_order(implementation):
    first, second = jrnn.GRUCell(3), jrnn.LSTMCell(4)
    layer = jrnn.Stack([first, first, second])

    def model(params, xs):
        _, ys = jrnn.run(layer, params, xs, implementation=implementation)
        return jrnn.ctc_loss(ys, LABELS, implementation=implementation)

    decisions = jrnn.explain(model, abstract_params(layer), XS)
    assert [(each.operation, each.layer, each.shape) for each in decisions] == [
        ("run", first, (2, 5, 3)),
        ("run", second, (2, 5, 3)),
        ("ctc_loss", None, (2, 5, 4)),
    ]
    assert {each.implementation for each in decisions} == {implementation}


def test_explain_prints_a_line_a_decision_and_never_warns(kernels):
    layer = jrnn.Stack([CELL, UNFUSABLE])
    fused, plain = str(jrnn.explain(jrnn.run, layer, abstract_params(layer), XS)).splitlines()
    assert fused == (
        "run of LSTMCell(hidden_size=4) on (2, 5, 3): "
        "pallas (the fused kernel applies: block schedule forward, block schedule backward)"
    )
    assert ": scan (" in plain
    assert "`lgamma`" in plain.split(": scan")[1]


@pytest.mark.parametrize(
    ("cell", "steps", "requested", "environment", "expected"),
    [
        (CELL, 1, None, "", "scan"),
        (UNFUSABLE, 1, None, "", "scan"),
        (CELL, 2, None, "", "pallas"),
        (CELL, 1, "pallas", "", "pallas"),
        (CELL, 1, None, "pallas", "pallas"),
    ],
)
def test_a_single_step_takes_scan_without_a_warning(
    kernels, monkeypatch, cell, steps, requested, environment, expected
):
    monkeypatch.setenv("JRNN_IMPLEMENTATION", environment)
    params = abstract_params(cell)

    def outputs(params):
        return jrnn.run(cell, params, XS[:, :steps], implementation=requested)[1]

    (decision,) = jrnn.explain(outputs, params)
    assert decision.implementation == expected
    assert ("is faster" in decision.reason) == (expected == "scan")
    program = jax.jit(outputs).lower(params).as_text(debug_info=True)
    assert ("jrnn_" in program) == (expected == "pallas")


def test_explain_sees_through_a_warm_jit_and_leaves_it_warm():
    traces = []

    @jax.jit
    @jax.checkpoint
    def loss(logits):
        traces.append(None)
        return jrnn.ctc_loss(logits, LABELS, implementation="scan")

    loss.trace(XS)
    assert [len(jrnn.explain(loss, XS)) for _ in range(2)] == [1, 1]
    loss.trace(XS)
    assert len(traces) == 3


def test_explain_makes_only_arrays_abstract():
    def function(batch, size, *, name, key):
        assert all(isinstance(each, jax.core.Tracer) for each in (batch["xs"], key))
        assert (batch["ids"].tolist(), batch["lengths"], size, name) == (["a"], [5, 2], 3, "b")
        return object()

    batch = {"xs": XS, "ids": np.array(["a"]), "lengths": [5, 2]}
    decisions = jrnn.explain(function, batch, 3, name="b", key=jax.random.key(0))
    assert decisions == []
    assert "no call" in str(decisions)


def test_explain_leaves_nnx_modules_as_they_were():
    model = jrnn.nnx.GRU(3, 3, num_layers=2, dropout=0.5, implementation="scan", rngs=nnx.Rngs(0))
    before = jax.tree.leaves(model)

    @nnx.jit
    def step(model, xs):
        return nnx.grad(lambda model: jnp.sum(model(xs)[1]))(model)

    for arguments in [(model,), (model.__call__,), (step, model)]:
        (decision,) = jrnn.explain(*arguments, XS)
        assert decision.layer == jrnn.GRUCell(3)
    assert all(a is b for a, b in zip(jax.tree.leaves(model), before, strict=True))


def test_explain_refuses_a_result_in_place_of_a_function():
    with pytest.raises(TypeError, match="fn must be callable"):
        jrnn.explain(XS)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("mapped", [False, True], ids=["set_mesh", "shard_map"])
def test_a_cell_first_seen_under_a_mesh_gets_the_kernel(kind, mapped, kernels):
    cell = jrnn.GRUCell(
        2, bias_init=lambda _, *rest: jnp.zeros(*rest)
    )  # equal to no cell seen before

    def function(params, xs):
        return jrnn.run(cell, params, xs)[1]

    if mapped:
        function = jax.shard_map(function, in_specs=(P(), P("data")), out_specs=P("data"))
    params = abstract_params(jrnn.GRUCell(2))
    with jax.set_mesh(mesh_of(kind)):
        xs = jax.device_put(np.ones((4, 5, 3), np.float32), P("data"))
        (decision,) = jrnn.explain(function, params, xs)
    assert decision.implementation == "pallas", decision.reason


def test_explain_gives_time_major_shapes_as_they_were_passed():
    def both(params, xs):
        jrnn.run(CELL, params, xs, time_major=True)
        jrnn.ctc_loss(xs, LABELS, time_major=True)

    decisions = jrnn.explain(both, abstract_params(CELL), XS.swapaxes(0, 1))
    assert [decision.shape for decision in decisions] == [(5, 2, 3)] * 2
