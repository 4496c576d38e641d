"""A step that is computed and dropped reaches no gradient, and sets off no alarm."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jrnn
from tests.recurrence.helpers import all_finite, bits, normal, random_params, weighted_sum
from tests.support import assert_close
from tests.transforms.table import mesh_of

B, T, D = 4, 4, 3
XS = 3 + np.abs(normal(B, T, D))
MASK = bits("1100", "0000", "0011", "1010")
RESETS = bits("0001", "0100", "0100", "0010")

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def standardised(state, x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def logarithm(state, x):
    """Undefined for inputs below 2, and so for any likely constant."""
    return jnp.log(x - 2)


def overflowing(state, x):
    return jnp.exp(100 * (3 - x))


def two_steps_only(state, x):
    """Undefined on the state that a row of MASK ends in."""
    return x * jnp.sqrt(1.5 - state["count"].astype(x.dtype))


@dataclasses.dataclass(frozen=True)
class Fragile(jrnn.Cell):
    """Its step is finite only where `features(state, x)` is. The outputs are above 3, like XS."""

    features: object

    output_size = D

    def init(self, key, input_size):
        return {"kernel": jax.random.normal(key, (input_size, D))}

    def initial_state(self, batch_shape):
        return {"h": jnp.ones((*batch_shape, D)), "count": jnp.zeros((*batch_shape, 1), "int32")}

    def step(self, params, state, x):
        h = 4 + jnp.tanh(self.features(state, x) @ params["kernel"] + state["h"] / 8)
        return {"h": h, "count": state["count"] + 1}, h


def loss_of(layer, **options):
    def loss(params, xs, mask=MASK, **arrays):
        _, ys = jrnn.run(layer, params, xs, mask=mask, implementation="scan", **options, **arrays)
        return jnp.sin(ys).sum()

    return loss


def unpadded_loss(cell, params, xs, mask=MASK, reverse=False):
    """The same loss, from `cell.step` on the real steps alone."""
    total = jnp.zeros(())
    for row, real in zip(xs, mask, strict=True):
        state = cell.initial_state(())
        for t in np.flatnonzero(real)[:: -1 if reverse else 1]:
            state, y = cell.step(params, state, row[t])
            total += jnp.sin(y).sum()
    return total


def checked_gradient(loss, *arguments):
    """The gradients of the first two arguments. Raises if any value on the way was NaN."""
    checked = checkify.checkify(jax.grad(loss, (0, 1)), checkify.float_checks)
    error, gradients = jax.jit(checked)(*arguments)
    error.throw()
    return gradients


@pytest.mark.parametrize(
    ("features", "options"),
    [
        (standardised, {}),
        (two_steps_only, {"reverse": True}),
        slow(logarithm, {"checkpoint_every": 3}),
        slow(overflowing, {}),
        slow(two_steps_only, {"checkpoint_every": 3, "reverse": True}),
    ],
)
def test_a_step_that_is_finite_only_on_real_inputs(features, options):
    cell = Fragile(features)
    params, padded = random_params(cell, D), np.where(MASK[..., None], XS, np.nan)
    exact = functools.partial(unpadded_loss, cell, reverse="reverse" in options)
    gradient = jax.jit(jax.grad(loss_of(cell, **options), (0, 1)))
    if "checkpoint_every" not in options:  # a chunk may have no real step to repeat
        gradient = functools.partial(checked_gradient, loss_of(cell, **options))
    assert_close(gradient(params, padded), jax.jit(jax.grad(exact, (0, 1)))(params, XS))


@pytest.mark.parametrize("units", [D, slow(64)])
def test_gates_that_are_finite_only_on_real_inputs(units):
    cell = jrnn.ElmanCell(units, activation=lambda x: jnp.log(x - 2))
    params = jax.tree.map(lambda leaf: np.abs(leaf) / 20, random_params(cell, D))
    params["input_kernel"] += 0.4
    exact = jax.jit(jax.grad(functools.partial(unpadded_loss, cell), (0, 1)))(params, XS)
    assert_close(checked_gradient(loss_of(cell), params, XS), exact)


@pytest.mark.slow
def test_a_stand_in_starts_from_the_state_that_a_reset_leaves():
    cell = Fragile(two_steps_only)
    spent = jax.tree.map(lambda leaf: leaf + 9, cell.initial_state((B,)))
    loss = functools.partial(loss_of(cell), resets=bits("1000", "0000", "0100", "1000"))
    params = random_params(cell, D)
    gradients = checked_gradient(functools.partial(loss, state=spent), params, XS)
    assert_close(gradients, jax.jit(jax.grad(loss, (0, 1)))(params, XS))


@pytest.mark.slow
def test_the_upper_layers_of_a_stack_never_see_the_zeros_of_padding():
    stack = jrnn.Stack([Fragile(standardised), jrnn.Bidirectional(Fragile(logarithm))])
    assert all_finite(checked_gradient(loss_of(stack), random_params(stack, D), XS))


def test_a_batch_with_no_real_step_has_zero_gradient():
    cell = Fragile(logarithm)
    gradients = jax.jit(jax.grad(loss_of(cell), (0, 1)))(random_params(cell, D), XS, MASK & False)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))


@pytest.mark.slow
def test_an_empty_example_under_vmap():
    cell = Fragile(logarithm)
    params, loss = random_params(cell, D), loss_of(cell)
    each = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(params, XS, MASK)["kernel"]
    assert not each[1].any()
    assert_close(each.sum(0), jax.jit(jax.grad(loss))(params, XS)["kernel"])


def test_vmap_over_no_examples():
    cell = Fragile(logarithm)
    each = jax.vmap(loss_of(cell), (None, 0, 0))
    assert jax.eval_shape(each, random_params(cell, D), XS[:0], MASK[:0]).shape == (0,)


def test_vmap_over_masks_does_not_copy_the_weights():
    cell = Fragile(logarithm)
    each = jax.vmap(loss_of(cell), (None, 0, 0))
    gradient = jax.grad(lambda *arguments: each(*arguments).sum())
    assert f"[{B},{D},{D}]" not in str(jax.make_jaxpr(gradient)(random_params(cell, D), XS, MASK))


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_device_whose_rows_are_all_empty(axis_type, mapped):
    cell = Fragile(logarithm)
    params, loss = random_params(cell, D), loss_of(cell)
    each = jax.vmap(loss, (None, 0, 0)) if mapped else loss
    expected = jax.jit(jax.grad(loss))(params, XS)
    mesh = mesh_of(axis_type)
    batch = jax.device_put((XS, MASK), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda *arguments: each(*arguments).sum()))(params, *batch)
    assert_close(gradient, expected)


@pytest.mark.slow
def test_stand_ins_with_symbolic_sizes():
    cell = Fragile(logarithm)
    params, gradient = random_params(cell, D), jax.jit(jax.grad(loss_of(cell, reverse=True)))
    batch = jax.export.symbolic_args_specs((XS, MASK), ("b, t, _", "b, t"))
    exported = jax.export.export(gradient)(params, *batch)
    assert_close(exported.call(params, XS, MASK), gradient(params, XS, MASK))


def test_a_row_with_no_real_step_borrows_a_state_that_holds_a_key():
    class Noisy(Fragile):
        def initial_state(self, batch_shape):
            key = jnp.broadcast_to(jax.random.key(0), batch_shape)
            return super().initial_state(batch_shape) | {"key": key}

        def step(self, params, state, x):
            new_state, y = super().step(params, state, x)
            return new_state | {"key": state["key"]}, y

    cell = Noisy(logarithm)
    assert all_finite(jax.jit(jax.grad(loss_of(cell)))(random_params(cell, D), XS))


# Alarms


def under_checkify(function, *arguments):
    error, result = jax.jit(checkify.checkify(function, checkify.float_checks))(*arguments)
    error.throw()
    return result


def under_debug_nans(function, *arguments, jit=True):
    with jax.debug_nans(True), contextlib.nullcontext() if jit else jax.disable_jit():
        return function(*arguments)


each_alarm = pytest.mark.parametrize(
    "alarm",
    [under_checkify, slow(under_debug_nans), slow(functools.partial(under_debug_nans, jit=False))],
    ids=["checkify", "debug_nans", "debug_nans without jit"],
)


@each_alarm
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (jrnn.ElmanCell(64, recurrent_dropout=0.5), {"checkpoint_every": 3}),
        slow(jrnn.Stack([jrnn.LSTMCell(D, layer_norm=True), jrnn.GRUCell(D)], dropout=0.5), {}),
    ],
)
def test_run_sets_off_no_alarm(layer, options, alarm):
    def loss(params, lengths):
        arrays = {"lengths": lengths, "resets": RESETS, "dropout_key": jax.random.key(0)}
        return weighted_sum(jrnn.run(layer, params, XS, implementation="scan", **options, **arrays))

    arguments = random_params(layer, D), np.array([4, 0, 2, 1])
    # vmap makes the lengths traced even without jit, so that run provides for bad ones.
    each = jax.vmap(jax.value_and_grad(loss))
    assert all_finite(alarm(each, *jax.tree.map(lambda leaf: leaf[None], arguments)))


@pytest.mark.slow
@each_alarm
def test_a_step_and_the_flax_modules_set_off_no_alarm(alarm):
    cell, lengths = jrnn.ElmanCell(D), np.array([4, 0, 2, 1])
    params = random_params(cell, D)
    graph, weights = nnx.split(jrnn.nnx.RNN(cell, D, rngs=nnx.Rngs(0), implementation="scan"))

    def loss(params, weights):
        linen = jrnn.linen.RNN(cell, implementation="scan")
        results = [
            cell.step(params, cell.initial_state((B,)), XS[:, 0]),
            linen.apply({"params": params}, XS, lengths=lengths),
            nnx.merge(graph, weights)(XS, lengths=lengths),
        ]
        return weighted_sum(results)

    assert all_finite(alarm(jax.value_and_grad(loss, (0, 1)), params, weights))


def test_the_gradient_of_a_checkified_run():
    cell = jrnn.ElmanCell(64)
    params, loss = random_params(cell, D), functools.partial(loss_of(cell), mask=None)
    checked = checkify.checkify(loss, checkify.float_checks)
    gradient, error = jax.jit(jax.grad(lambda p: checked(p, XS)[::-1], has_aux=True))(params)
    error.throw()
    assert_close(gradient, jax.jit(jax.grad(loss))(params, XS))


@pytest.mark.slow
def test_nan_at_a_real_step_still_sets_off_checkify():
    cell = jrnn.ElmanCell(64)
    with pytest.raises(checkify.JaxRuntimeError, match="nan"):
        under_checkify(loss_of(cell), random_params(cell, D), XS * np.nan)


@pytest.mark.parametrize(
    "cell", [jrnn.GRUCell(D), slow(jrnn.LSTMCell(64)), slow(jrnn.LSTMCell(D, layer_norm=True))]
)
@pytest.mark.parametrize("reverse", [False, slow(True)])
def test_a_nan_in_a_state_that_no_real_step_reads_reaches_no_gradient(
    cell, reverse, implementation
):
    """Row 1 is empty, row 2 is reset before its first real step, and row 0 after its last."""
    params, start = random_params(cell, D), cell.initial_state((B,))
    mask, resets = bits("1100", "0000", "0011", "1010"), bits("0001", "0100", "0100", "0000")
    if reverse:
        mask, resets = mask[:, ::-1], np.roll(resets[:, ::-1], 1, axis=1)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(params, state, fresh):
        options = {"mask": mask, "resets": resets, "implementation": implementation}
        last, ys = jrnn.run(cell, params, XS, state, reset_state=fresh, reverse=reverse, **options)
        return weighted_sum(ys), last

    def spoilt(*rows):
        return jax.tree.map(lambda leaf: leaf.at[np.array(rows)].set(jnp.nan), start)

    found, last = gradient(params, spoilt(1, 2), spoilt(0, 1, 3))
    assert_close(found, gradient(params, start, start)[0])
    assert np.isnan(jax.tree.leaves(last)[0]).all(axis=1).tolist() == [True, True, False, False]
