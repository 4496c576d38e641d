"""`jrnn.scan` means what `lax.scan` means, and says where it runs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jrnn
from jrnn.loops import _chunks
from pallas_kernels.recurrence.passes import folds
from tests.loops.helpers import assert_same, check, on_kernel
from tests.promotion import default_promotion
from tests.recurrence.helpers import normal
from tests.support import assert_close, tolerance

T, B, H = 9, 4, 4  # B = H, which could hide a mistake of axes
W, XS = normal(H, H) / 2, normal(T, B, H)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def elman(w, h, x):
    h = jnp.tanh(h @ w + x)
    return h, h


def rows_first(scan, w, xs, **options):
    return scan(functools.partial(elman, w), xs[0], xs, **options)


def in_reverse(scan, w, xs):
    return rows_first(scan, w, xs, reverse=True, unroll=2)


def rows_last(scan, w, xs):
    return scan(lambda h, x: (jnp.tanh(w @ h + x), h.T), xs[0], xs)


def no_rows(scan, w, xs):
    return rows_first(scan, w, xs[:, 0])


def two_axes_of_rows(scan, w, xs):
    return rows_first(scan, w, jnp.stack([xs, -xs, xs * xs], axis=2))


def mapped_rows(scan, w, xs):
    return jax.vmap(functools.partial(rows_first, scan, w), 1)(xs)


def mapped_weights(scan, w, xs):
    return jax.vmap(lambda w: rows_first(scan, w, xs))(jnp.stack([w, w.T]))


def shared_carries(scan, w, xs):
    def step(carry, x):
        h, time, count = carry
        h, _ = elman(w, h, x * jnp.sin(time))
        return (h, time + w[0, 0], count + count), (h, time)

    return scan(step, (xs[0], w[1, 1], 1), xs)


def constants_by_row(scan, w, xs):
    decay, shift = jax.nn.sigmoid(xs[1, :, :1]), xs[2]
    return scan(lambda h, x: elman(w, decay * h, x + shift), xs[0], xs)


def no_inputs(scan, w, xs):
    return scan(lambda h, _: elman(w, h, 0.5), xs[0], None, length=T)


def no_steps(scan, w, xs):
    return scan(functools.partial(elman, w), xs[0], xs[:0])


def leaves_that_are_none(scan, w, xs):
    def step(carry, x):
        return {"h": elman(w, carry["h"], x[0])[0], "nothing": None}, None

    return scan(step, {"h": xs[0], "nothing": None}, (xs, None))


def python_numbers(scan, w, xs):
    def step(carry, x):
        level, weak, flag = carry
        return (w[0, 0] * level + x, weak * 0.5, ~flag), (jnp.where(flag, level, weak), weak, 1)

    return scan(step, (0, 1.0, jnp.bool(True)), xs[:, 0, 0])


def indexing_by_the_input(scan, w, xs):
    return scan(lambda h, t: elman(w, h, jnp.asarray(xs)[t]), xs[0], jnp.arange(T))


def indexing_by_a_count(scan, w, xs):
    def step(carry, _):
        h, t = carry
        return (elman(w, h, jnp.asarray(xs)[t // 2])[0], t + 2), (h, t)

    return scan(step, (xs[0], 1), length=T, reverse=True)


def outputs_that_need_no_carry(scan, w, xs):
    return scan(lambda h, x: (elman(w, h, x)[0], (h, jnp.sort(x), h, w.astype("uint8"))), xs[0], xs)


def a_step_of_single_numbers(scan, w, xs):
    def step(total, x):
        total = x[0] + w[0, 0] * x[1] * total
        return total, total

    return scan(step, jnp.zeros(B), (xs[..., 0], xs[..., 1] > 0), reverse=True)


def noise_from_keys(scan, w, xs):
    def step(h, x):
        return elman(w, h, x[0] + jax.random.normal(x[1], h.shape))

    return scan(step, xs[0], (xs, jax.random.split(jax.random.key(0), T)))


def a_checkpointed_step(scan, w, xs):
    return scan(jax.checkpoint(functools.partial(elman, w)), xs[0], xs)


def rows_that_mix(scan, w, xs):
    return scan(lambda h, x: elman(w, h - h.mean(0), x), xs[0], xs)


def a_linear_loop_in_a_rule(scan, w, xs):
    def smooth(xs):
        return scan(lambda level, x: (0.5 * level + x,) * 2, jnp.zeros((B, H)), xs)[1]

    function = jax.custom_jvp(smooth)
    function.defjvps(lambda tangent, _, xs: smooth(tangent))
    return function(xs @ w)


@pytest.mark.parametrize(
    "program",
    [
        *(rows_first, rows_last, shared_carries, python_numbers, indexing_by_a_count),
        *map(slow, [in_reverse, no_rows, two_axes_of_rows, mapped_rows, mapped_weights]),
        *map(slow, [constants_by_row, no_inputs, leaves_that_are_none, indexing_by_the_input]),
        *map(slow, [outputs_that_need_no_carry, a_step_of_single_numbers, noise_from_keys]),
        *map(slow, [a_checkpointed_step, rows_that_mix, a_linear_loop_in_a_rule]),
    ],
)
def test_values_gradients_and_types_equal_lax_scans(program, kernels):
    check(program, W, XS)


@pytest.mark.slow
@pytest.mark.bfloat16
def test_a_carry_is_rounded_to_its_own_type_at_each_step(kernels):
    def count(scan):
        start = jnp.full((2, 3), 250, jnp.bfloat16)
        return scan(lambda total, _: (total + 1, total), start, length=T)

    assert_close(count(on_kernel), count(lax.scan), 1e-9)
    assert (count(on_kernel)[0] == 256).all()


def test_no_steps(kernels):
    assert_same(*(functools.partial(no_steps, scan) for scan in (on_kernel, lax.scan)), W, XS)


def test_on_scan_it_is_lax_scan():
    def lowered(scan):
        return jax.jit(lambda w, xs: rows_first(scan, w, xs, unroll=3)).lower(W, XS).as_text()

    assert lowered(functools.partial(jrnn.scan, implementation="scan")) == lowered(lax.scan)


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda h, x: (h, x), 0.0),
        (lambda h, x: (h, x), 0.0, XS, T + 1),
        (lambda h, x: (h, x), 0.0, (XS, XS[1:])),
        (lambda h, x: (x, x), 0.0, XS),
        (lambda h, x: h, 0.0, XS),
        (lambda h, x: ((h, h), x), 0.0, XS),
    ],
)
def test_the_errors_are_lax_scans(arguments, kernels):
    with pytest.raises((TypeError, ValueError)) as expected:
        lax.scan(*arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value).splitlines()[0])):
        jrnn.scan(*arguments)


def special_function(h, x):
    return lax.lgamma(h * h + 1) / 9 + x, h


def printing(h, x):
    jax.debug.print("{}", x.shape[0], ordered=True)
    return h + x, h


def drawing_from_rbg(h, x):
    key = jax.random.fold_in(jax.random.key(0, impl="rbg"), x.argmax())
    return h + jax.random.normal(key, h.shape), h


@pytest.mark.parametrize(
    ("step", "cause"),
    [(special_function, "`lgamma`"), (printing, "side effect"), (drawing_from_rbg, "rbg")],
)
def test_a_step_that_no_kernel_takes_warns_once_and_runs_on_scan(step, cause, kernels):
    message = rf"scan of {step.__name__} \(test_scan.py:\d+\).*{cause}.*\(test_scan.py:\d+\)"
    with pytest.warns(jrnn.FallbackWarning, match=message) as caught:
        found = [jrnn.scan(step, XS[0], XS) for _ in range(2)]
    assert [each.filename for each in caught] == [__file__]
    assert_close(found[0], lax.scan(step, XS[0], XS))
    with pytest.raises(jrnn.UnsupportedError, match=cause):
        on_kernel(step, XS[0], XS)


AFTER_THE_LOOP = {
    "lgamma": lambda old, new, x: lax.lgamma(1 + old * old + new * new) * x,
    "fft": lambda old, new, x: (jnp.fft.rfft(new + x).real, new),
    "eigh": lambda old, new, x: jnp.linalg.eigvalsh(new.T @ new + jnp.diag(jnp.arange(H) * 9.0)),
    "pooling": lambda old, new, x: lax.reduce_window(new, 0.0, lax.add, (1, 2), (1, 2), "VALID"),
    "while": lambda old, new, x: lax.while_loop(lambda n: n < 9, lambda n: 2 * n + 1, new.argmax()),
}


@pytest.mark.parametrize("reverse", [False, slow(True)])
@pytest.mark.parametrize("name", [x if x == "lgamma" else slow(x) for x in AFTER_THE_LOOP])
def test_what_only_an_output_needs_may_be_anything(name, reverse, kernels):
    def program(scan, w, xs):
        def step(old, x):
            new, _ = elman(w, old, x)
            return new, AFTER_THE_LOOP[name](old, new, x)

        return scan(step, xs[0], xs, reverse=reverse)

    check(program, W, XS, limit=10 * tolerance())


def test_the_reason_names_the_carry_s_obstacle_and_not_the_output_s(kernels):
    with pytest.raises(jrnn.UnsupportedError, match="`digamma`"):
        on_kernel(lambda h, x: (lax.digamma(h) + x, lax.lgamma(h)), XS[0], XS)


def explained(program, *arguments):
    with jrnn.assume_gpu("H100"), default_promotion():
        return jrnn.explain(program, *arguments)


def test_explain_names_the_step_and_its_schedules():
    def step(h, x):
        return elman(W, h, x)

    [decision] = explained(jrnn.scan, step, XS[0], XS)
    assert (decision.operation, decision.implementation) == ("scan", "pallas")
    assert re.fullmatch(
        r"scan of step \(test_scan.py:\d+\) on \(9, 4, 4\): pallas "
        r"\(the fused kernel applies: block schedule forward, block schedule backward\)",
        str(decision),
    )


def test_explain_names_a_layers_schedules_too():
    cell = jrnn.GRUCell(1)
    [decision] = explained(jrnn.run, cell, cell.init(jax.random.key(0), H), XS)
    assert decision.reason.endswith("thread schedule forward, thread schedule backward")


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda: rows_first(jrnn.scan, W, XS[:2]), "fewer than"),
        (lambda: jrnn.scan(lambda _, x: (None, jnp.sort(x)), None, XS), "carries nothing"),
        (lambda: jrnn.scan(lambda t, x: (t + 1, x[t]), 0, XS), "but counters"),
        (
            lambda: rows_first(jrnn.scan, jnp.zeros((8192, 8192)), jnp.zeros((T, 64, 8192))),
            "this size",
        ),
    ],
)
def test_scan_that_loses_nothing_is_no_fallback(program, reason, kernels):
    [decision] = explained(program)
    assert decision.implementation == "scan"
    assert reason in decision.reason
    jax.eval_shape(program)  # a warning would be an error


def test_a_loop_that_fills_a_large_buffer_stays_on_scan():
    def fill(xs):
        def step(carry, t):
            h = jnp.tanh(carry[0] + xs[t])
            return (h, carry[1].at[t].set(h)), None

        return jrnn.scan(step, (xs[0], jnp.zeros_like(xs)), jnp.arange(len(xs)))

    large, small = (jax.ShapeDtypeStruct(x, "float32") for x in [(500, 32, 256), (20, 4, 8)])
    assert "this size" in explained(fill, large)[0].reason
    assert explained(fill, small)[0].implementation == "pallas"


def test_indexing_a_very_long_input_by_the_carry_is_decided_without_listing_it():
    def follow(pointers):
        return jrnn.scan(lambda at, row: (row[at], at), jnp.int32(0), pointers)

    [decision] = explained(follow, jax.ShapeDtypeStruct((T, 10**6), "int32"))
    assert "this size" in decision.reason


def test_a_loop_of_integers_has_no_backward_pass():
    pointers = np.zeros((T, 5), "int32")
    [decision] = explained(jrnn.scan, lambda at, row: (row[at], at), jnp.int32(0), pointers)
    assert decision.reason.endswith(": thread schedule forward")


def test_a_loop_around_a_fused_loop_is_no_fallback(kernels):
    def program(scan, w, xs):
        return scan(lambda w, x: (w + rows_first(scan, w, x)[0] / 9, None), w, jnp.stack([xs] * T))

    decisions = explained(program, jrnn.scan, W, XS)
    assert [each.implementation for each in decisions] == ["pallas", "scan"]
    assert "another loop" in decisions[1].reason
    check(program, W, XS, limit=10 * tolerance())


@pytest.mark.slow
@pytest.mark.parametrize("program", [in_reverse, indexing_by_a_count, a_checkpointed_step])
def test_chunks_equal_the_whole(program, kernels, monkeypatch):
    chunks, run = [], _chunks._run_in_chunks
    monkeypatch.setattr(_chunks, "SPARE_BYTES", 1000)
    monkeypatch.setattr(_chunks, "_run_in_chunks", lambda *a: chunks.append(a[2]) or run(*a))
    jax.clear_caches()
    with default_promotion():
        assert_close(program(on_kernel, W, XS), program(lax.scan, W, XS))
    check(program, W, XS)
    jax.clear_caches()
    assert 1 < chunks[0] < T


@pytest.mark.slow
@pytest.mark.parametrize("gradient", [False, True])
def test_work_ahead_of_the_loop_is_never_held_for_all_steps(gradient, kernels):
    """For all steps, the frozen features would take 16 GB."""

    def loss(w, xs):
        def step(h, x):
            return elman(w, h, jnp.sin(x[..., None] * jnp.arange(2.0**16)[None, None]).mean(-1))

        return jrnn.scan(step, xs[0], xs)[0].sum()

    xs = jax.ShapeDtypeStruct((4000, B, H), np.float32)
    program = str(jax.make_jaxpr(jax.grad(loss) if gradient else loss)(W, xs))
    assert "jrnn_kernel_forward" in program
    assert max(map(int, re.findall(rf"f32\[(\d+),{B},{H},65536\]", program))) < 50


def test_the_search_for_slices_does_not_list_a_fold_s_terms_at_each_attempt(monkeypatch):
    """Those of a sort are the square of its length, and the search makes dozens of attempts."""

    def step(h, x):
        return jnp.tanh(jnp.cumsum(jnp.sort(h + x), axis=1)), None

    bodies, make_body = [], folds._Body
    monkeypatch.setattr(folds, "_Body", lambda *given: bodies.append(given) or make_body(*given))
    explained(jrnn.scan, step, normal(B, 100), normal(T, B, 100))
    assert 0 < len(bodies) < 1000


@pytest.mark.slow
def test_nested_moves_of_a_reduction_s_terms_end_on_scan():
    """The derivative of a product halves its terms again and again, and each half is a move."""

    def step(h, x):
        return (h[:, :, None] * x[:, None] + 1).prod(1), None

    [decision] = explained(jrnn.scan, step, normal(B, 256), normal(T, B, 256))
    assert "moves the terms of a reduction too many times" in decision.reason


@pytest.mark.slow
@pytest.mark.parametrize("gradient", [False, True])
def test_work_after_the_loop_is_never_held_for_all_steps(gradient, kernels):
    def loss(w, xs):
        def step(h, x):
            terms = lax.lgamma(lax.stop_gradient(h)[..., None] + jnp.arange(2.0**16)[None, None])
            return elman(w, h, x)[0], (h * terms.mean(-1)).sum()

        return jrnn.scan(step, xs[0], xs)[1].sum()

    xs = jax.ShapeDtypeStruct((4000, B, H), np.float32)
    program = str(jax.make_jaxpr(jax.grad(loss) if gradient else loss)(W, xs))
    assert "jrnn_kernel_forward" in program
    assert max(map(int, re.findall(rf"f32\[(\d+),{B},{H},65536\]", program))) < 50


def test_outside_jit_a_second_call_compiles_nothing(kernels, caplog):
    step = functools.partial(elman, W)
    jrnn.scan(step, XS[0], XS)
    with jax.log_compiles():
        jrnn.scan(step, XS[0], XS)
    assert "Compiling" not in caplog.text
