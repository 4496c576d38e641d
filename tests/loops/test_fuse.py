"""`fuse` leaves a function as it was, but for where its scans run."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jrnn
from tests.loops.helpers import assert_same
from tests.loops.test_scan import XS, B, H, T, W, elman, explained, rows_first, slow
from tests.promotion import default_promotion
from tests.support import assert_close, tolerance

ROWS, LENGTHS = XS.swapaxes(0, 1), np.array([T, 3, 1, 7], np.int32)
KEY = jax.random.key(0)
loop = functools.partial(rows_first, lax.scan)


def check(function, *arguments, scans=1):
    fused = jrnn.fuse(function)
    assert [each.implementation for each in explained(fused, *arguments)] == ["pallas"] * scans
    with default_promotion():
        assert "jrnn_kernel_forward" in str(jax.make_jaxpr(fused)(*arguments))
    assert_same(fused, function, *arguments)


def in_cond(w, xs):
    return lax.cond(w[0, 0] < 9, loop, lambda w, xs: (xs[0], xs), w, xs)


def counting(w, xs):
    return lax.fori_loop(2, T + 2, lambda t, h: elman(w, h, xs[t - 2])[0], xs[0])


def mapped(w, xs):
    return jax.vmap(loop, (0, None))(jnp.stack([w, w.T]), xs)


@pytest.mark.parametrize(
    "function", [jax.jit(loop), counting, *map(slow, [jax.checkpoint(loop), in_cond, mapped])]
)
def test_it_reaches_a_scan_wherever_it_is(function, kernels):
    check(function, W, XS)


@pytest.mark.slow
def test_it_reaches_into_a_while_loop_and_an_outer_scan(kernels):
    def function(w, xs):
        def repeat(h, _):
            return lax.while_loop(lambda h: h[0, 0] < 3, lambda h: h + 1 + loop(w, xs + h)[0], h), h

        return lax.scan(repeat, xs[0], length=T)

    decisions = explained(jrnn.fuse(function), W, XS)
    assert [each.implementation for each in decisions] == ["pallas", "scan"]
    with default_promotion():
        assert_close(jrnn.fuse(function, implementation="pallas")(W, XS), function(W, XS))


@pytest.mark.slow
def test_it_reaches_into_shard_map(kernels):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("rows",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P(None, "rows")), "out_specs": jax.P("rows")}
    check(jax.shard_map(lambda w, xs: loop(w, xs)[0], mesh=mesh, **specs), W, XS)


def test_where_no_kernel_runs_the_program_is_unchanged():
    def lowered(function):
        return jax.jit(lambda *arguments: function(*arguments)).lower(W, XS).as_text()

    assert lowered(jrnn.fuse(in_cond, implementation="scan")) == lowered(in_cond)


def test_what_is_no_array_passes_through():
    marker = object()

    @jrnn.fuse
    def function(xs, axis, *, name, extra):
        """Its own words."""
        return xs.sum(axis), {"name": name + "!", "extra": extra, "rank": xs.ndim}

    total, others = function(XS, 1, name="sum", extra=marker)
    assert_close(total, XS.sum(1))
    assert others == {"name": "sum!", "extra": marker, "rank": 3}
    assert function.__doc__ == "Its own words."


def test_it_traces_its_function_on_every_platform():
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jrnn.fuse(lambda x: 1 if x.sum() > 0 else 0)(XS)


@pytest.mark.parametrize("fuse", [jrnn.fuse, lambda *a, **k: jrnn.nnx.fuse(*a, **k)])
def test_bad_arguments_are_refused_at_once(fuse):
    with pytest.raises(TypeError, match="fn must be callable"):
        fuse(3)
    with pytest.raises(ValueError, match="implementation"):
        fuse(loop, implementation="cudnn")


def test_it_chooses_at_each_call(kernels, monkeypatch):
    fused = jrnn.fuse(jax.jit(loop))

    def has_kernel():
        return "jrnn_kernel" in str(jax.make_jaxpr(lambda: fused(W, XS))())

    assert has_kernel()
    monkeypatch.setenv("JRNN_IMPLEMENTATION", "scan")
    assert not has_kernel()


def test_outside_jit_a_jitted_function_is_compiled_once(kernels, caplog):
    fused = jrnn.fuse(jax.jit(loop))
    fused(W, XS)
    with jax.log_compiles():
        fused(W, XS)
    assert "Compiling" not in caplog.text


def test_jrnns_own_loops_are_left_alone(kernels):
    cell = jrnn.GRUCell(H)

    def function(params, xs):
        ys = jrnn.run(cell, params, xs, implementation="scan")[1]
        labels = np.ones((B, 2), np.int32)
        losses = jrnn.ctc_loss(ys, labels, implementation="scan")
        return losses, jrnn.ctc_beam_search(ys), jrnn.scan(elman_step, W, XS, implementation="scan")

    def elman_step(h, x):
        return elman(W, h, x)

    arguments = cell.init(KEY, H), ROWS
    decisions = explained(jrnn.fuse(function), *arguments)
    assert [each.operation for each in decisions] == ["run", "ctc_loss", "scan"]
    assert "jrnn_kernel" not in str(jax.make_jaxpr(jrnn.fuse(function))(*arguments))


def test_around_a_gradient_it_is_right_and_says_where_it_belongs(kernels):
    gradient = jax.grad(lambda w, xs: loop(w, xs)[1].sum())
    assert_close(jrnn.fuse(gradient)(W, XS), gradient(W, XS))
    large = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(256, 256), (9, 32, 256)])
    with pytest.warns(jrnn.FallbackWarning, match="inside jax.grad"):
        jax.eval_shape(jrnn.fuse(gradient), *large)


@pytest.mark.slow
def test_short_inner_loops_join_the_outer_one(kernels):
    def function(w, xs):
        def step(h, x):
            return lax.fori_loop(0, 9, lambda _, h: h + (elman(w, h, x)[0] - h) / 9, h), h

        return lax.scan(step, xs[0], jnp.concatenate([xs, xs]))

    [decision] = explained(jrnn.fuse(function), W, XS)
    assert (decision.implementation, decision.shape[0]) == ("pallas", 2 * len(XS))
    assert_same(jrnn.fuse(function), function, W, XS)


def test_a_library_s_scan_is_known_by_the_line_that_called_it(kernels):
    model = nn.RNN(nn.GRUCell(H))
    variables = jax.eval_shape(model.init, jax.random.key(0), XS)
    [decision] = explained(jrnn.fuse(model.apply), variables, XS)
    assert re.search(r"body_fn \(test_\w+.py:\d+\)", str(decision))


def test_outputs_that_nothing_reads_are_no_obstacle(kernels):
    def function(w, xs):
        return lax.scan(lambda h, x: (elman(w, h, x)[0], lax.lgamma(h)), xs[0], xs)[0]

    assert explained(jrnn.fuse(function), W, XS)[0].implementation == "pallas"
    assert "lgamma" not in str(jax.make_jaxpr(jrnn.fuse(function))(W, XS))


# Other libraries' models


@pytest.mark.parametrize(
    "model",
    [
        nn.RNN(nn.GRUCell(H), return_carry=True),
        slow(nn.RNN(nn.LSTMCell(H), reverse=True, keep_order=True)),
        slow(nn.RNN(nn.MGUCell(H))),
        slow(nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(H)), nn.RNN(nn.OptimizedLSTMCell(H)))),
    ],
)
def test_a_linen_model(model, kernels):
    with default_promotion():
        variables = model.init(KEY, ROWS)
    check(functools.partial(model.apply, seq_lengths=LENGTHS), variables, ROWS)


@pytest.mark.slow
def test_a_cell_under_linens_scan(kernels):
    model = nn.scan(nn.SimpleCell, variable_broadcast="params", split_rngs={"params": False})(H)
    with default_promotion():
        variables = model.init(KEY, XS[0], XS)
    check(model.apply, variables, XS[0], XS)


@pytest.mark.parametrize(
    "wrap", [lambda rnn: rnn, lambda rnn: rnn.__call__, lambda rnn: lambda xs: rnn(2 * xs)]
)
def test_a_bound_linen_module_is_refused(wrap):
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, xs):
            return jrnn.fuse(wrap(nn.RNN(nn.GRUCell(H))))(xs)

    with default_promotion(), pytest.raises(TypeError, match=r"model\.apply"):
        Outer().init(KEY, ROWS)


class Tagger(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.rnn = nnx.RNN(nnx.GRUCell(H, H, rngs=rngs))
        self.norm, self.dropout = nnx.BatchNorm(H, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, xs):
        ys = self.rnn(xs, seq_lengths=LENGTHS)
        self.largest = nnx.Intermediate(ys.max())
        return self.dropout(self.norm(ys))


def floats_and_counts(model):
    return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, xs: jrnn.nnx.fuse(lambda model, xs: model(xs))(model, xs),
        slow(lambda model, xs: jrnn.nnx.fuse(model)(xs=xs)),
        slow(lambda model, xs: jrnn.nnx.fuse(model.__call__)(xs)),
    ],
)
def test_nnx_fuse_keeps_what_the_function_does_to_its_modules(call, kernels):
    def train(call):
        model = Tagger()
        step = nnx.jit(nnx.value_and_grad(lambda model: jnp.sin(call(model, ROWS)).sum()))
        return jax.tree.leaves([step(model), step(model)]), floats_and_counts(model)

    with default_promotion():
        assert explained(call, Tagger(), ROWS)[0].implementation == "pallas"
        assert_close(train(call), train(lambda model, xs: model(xs)), 10 * tolerance())


@pytest.mark.parametrize(
    "call",
    [
        lambda model: jrnn.fuse(lambda model: model(ROWS))(model),
        lambda model: jrnn.fuse(model)(ROWS),
        lambda model: jrnn.fuse(model.__call__)(ROWS),
        lambda model: jrnn.fuse(lambda xs: model(xs))(ROWS),
    ],
)
def test_plain_fuse_refuses_to_lose_an_update(call):
    model = Tagger()
    before = floats_and_counts(model)
    with default_promotion(), pytest.raises(TypeError, match=r"jrnn\.nnx\.fuse"):
        call(model)
    assert_close(floats_and_counts(model), before)
