"""`extras`, `context`, `reset_state`, pytree outputs and `AllStates`, with the rest of `run`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jrnn
from tests.recurrence import reference
from tests.recurrence.helpers import (
    Adder,
    ContextAdder,
    bits,
    normal,
    random_params,
    random_state,
    take,
)
from tests.recurrence.python_loop import truth, with_gradients
from tests.support import assert_close
from tests.transforms.problems import assert_only_sums_weights
from tests.transforms.table import mesh_of

B, T, D, H = 4, 5, 3, 3
XS = normal(B, T, D)
MASK = bits("11011", "00000", "00111", "11100")
RESETS = bits("10010", "00100", "01001", "00100")

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Reader(jrnn.Cell):
    """Reads inputs of every kind, and isn't finite on zeros. It has no `output_size`."""

    def init(self, key, input_size):
        return {"kernel": jnp.ones((input_size + H, H))}

    def initial_state(self, batch_shape, dtype=jnp.float32):
        return jnp.ones((*batch_shape, H), dtype)

    def step(self, params, h, x, *, extras, context):
        noise = jax.vmap(lambda key: jax.random.uniform(key, (H,), jnp.float32))(extras["key"])
        recalled = h * jnp.einsum("bsh,bsk->bk", context["memory"], context["memory"])
        total = jnp.concatenate([x.astype(h.dtype), recalled], -1) @ params["kernel"]
        total /= context["count"][:, None].astype(h.dtype)
        h = jnp.tanh(total + noise.astype(h.dtype)) * jnp.log(extras["gap"])[:, None]
        h = jnp.where(extras["flip"], -h, h)
        pairs = h[:, :, None] * h[:, None]
        return h, {"pairs": pairs, "sum": h.sum(-1), "flip": extras["flip"], "n": context["count"]}


READER = Reader()


def reader_arguments():
    gap = np.where(MASK, 2 + np.abs(normal(B, T)), np.nan)
    keys = jax.random.split(jax.random.key(0), (B, T))
    memory = np.where(MASK.any(1)[:, None, None], normal(B, 2, H), np.nan)
    return {
        "params": random_params(READER, D),
        "xs": XS,
        "state": random_state(READER, (B,)),
        "mask": MASK,
        "resets": RESETS,
        "reset_state": random_state(READER, (B,), seed=2),
        "extras": {"gap": gap, "key": keys, "flip": normal(B, T, H) > 0},
        "context": {"memory": memory, "count": np.array([2, 0, 3, 4], np.int32)},
    }


@functools.cache
def reader_truth(reverse=False):
    return truth(READER, reader_arguments(), reverse=reverse)


def on(implementation, layer, **options):
    return functools.partial(jrnn.run, layer, implementation=implementation, **options)


on_scan = functools.partial(on, "scan")


def differentiated(function):
    return jax.jit(functools.partial(with_gradients, function))


def shapes_of(function, *arguments, **arrays):
    result = jax.eval_shape(lambda: function(*arguments, **arrays))
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", result)


@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"checkpoint_every": 2}),
        slow({"reverse": True, "checkpoint_every": 3}),
    ],
)
def test_values_and_gradients_with_nan_in_the_padding(options, implementation):
    result = differentiated(on(implementation, READER, **options))(reader_arguments())
    assert_close(result, reader_truth("reverse" in options))


def test_inputs_and_pytree_outputs_keep_their_types():
    _, ys = shapes_of(on_scan(READER, dtype=jnp.bfloat16), **reader_arguments())
    assert ys == {
        "pairs": "float32[4, 5, 3, 3]",
        "sum": "float32[4, 5]",
        "flip": "bool[4, 5, 3]",
        "n": "int32[4, 5]",
    }


def by_row(function, arguments):
    """Applies a function to all the arguments that have a batch axis."""
    return jax.tree.map(function, arguments | {"params": None}) | {"params": arguments["params"]}


@pytest.mark.slow
def test_time_major_with_two_batch_axes():
    def run(**arguments):
        arguments = by_row(lambda leaf: leaf.reshape(2, 2, *leaf.shape[1:]), arguments)
        for name in ("xs", "mask", "resets", "extras"):
            arguments[name] = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 2, 0), arguments[name])
        state, ys = on_scan(READER, time_major=True)(**arguments)
        ys = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, 2), ys)
        return jax.tree.map(lambda leaf: leaf.reshape(B, *leaf.shape[2:]), (state, ys))

    assert_close(jax.jit(run)(**reader_arguments()), reader_truth()[0])


@pytest.mark.slow
def test_vmap_over_rows_with_no_batch_axis(implementation):
    def run(params, **rows):
        return jax.vmap(functools.partial(on(implementation, READER), params))(**rows)

    assert_close(differentiated(run)(reader_arguments()), reader_truth())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "every"), [("explicit", None), ("explicit", 2), ("auto", None), ("shard_map", 2)]
)
def test_a_sharded_batch(mode, every, implementation):
    mesh = mesh_of(AxisType.Auto if mode == "auto" else AxisType.Explicit)
    place = functools.partial(jax.device_put, device=NamedSharding(mesh, P("data")))
    arguments = by_row(place, reader_arguments())

    def on_rows(params, rows):
        return on(implementation, READER, checkpoint_every=every)(params, **rows)

    if mode == "shard_map":
        on_rows = jax.shard_map(on_rows, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    function = differentiated(lambda params, **rows: on_rows(params, rows))
    with jax.set_mesh(mesh):
        compiled = function.lower(arguments).compile()
        result = compiled(arguments)
    assert_close(result, reader_truth())
    if mode != "auto":  # there an empty row borrows from another device's
        assert_only_sums_weights(compiled.as_text(), arguments["params"])


@pytest.mark.slow
def test_a_bad_traced_length_spoils_every_output_of_its_row():
    lengths = np.array([T, T, T + 1, T])
    _, ys = jax.jit(on_scan(READER))(**reader_arguments(), lengths=lengths)
    assert np.isnan(ys["pairs"][2]).all()
    assert np.isnan(ys["sum"][2]).all()
    assert (ys["n"][2] == -1).all()
    assert_close(take(ys, [0, 1, 3]), take(reader_truth()[0][1], [0, 1, 3]))


@pytest.mark.parametrize("index", [np.s_[:0, :], np.s_[:, :0]])
def test_no_rows_or_no_steps(index):
    arguments = by_row(lambda leaf: leaf[index[0]], reader_arguments())
    for name in ("xs", "mask", "resets", "extras"):
        arguments[name] = jax.tree.map(lambda leaf: leaf[index], arguments[name])
    _, ys = shapes_of(on_scan(READER), **arguments)
    assert ys["pairs"] == f"float32{[*arguments['mask'].shape, H, H]}"
    assert ys["n"] == f"int32{list(arguments['mask'].shape)}"


# Layers of layers


@pytest.mark.parametrize(
    ("merge", "backward"), [slow("concat", None), slow("mean", None), slow("concat", "other")]
)
def test_two_directions_are_merged_leaf_by_leaf(merge, backward, implementation):
    other = type("Other", (Reader,), {})() if backward else None
    arguments = reader_arguments()
    arguments |= {name: (arguments[name],) * 2 for name in ("params", "state", "reset_state")}
    result = jax.jit(on(implementation, jrnn.Bidirectional(READER, merge=merge, backward=other)))(
        **arguments
    )
    states, ys = zip(reader_truth()[0], reader_truth(True)[0], strict=True)

    def join(a, b):
        if merge == "mean":
            return np.mean([a, b], axis=0)
        return np.stack([a, b], -1) if a.ndim == 2 else np.concatenate([a, b], -1)

    assert_close(result, (states, jax.tree.map(join, *ys)))


def test_each_cell_is_given_what_its_step_names():
    layer = jrnn.Stack([Adder(), jrnn.Bidirectional(ContextAdder(), merge="mean")])
    params, extras, context = ({}, ({}, {})), normal(B, T, D, seed=1), normal(B, D)
    _, ys = on_scan(layer)(params, XS, extras=extras, context=context.tolist())
    assert_close(ys, XS + extras + 2 * context[:, None])
    assert_close(on_scan(layer)(params, XS, extras=extras)[1], XS + extras)


@pytest.mark.parametrize(
    ("layer", "arrays", "error", "message"),
    [
        (jrnn.GRUCell(H), {"context": XS}, ValueError, "context was given, but no cell of GRUCell"),
        (ContextAdder(), {"extras": XS}, ValueError, "kwargs doesn't count"),
        (jrnn.AllStates(ContextAdder()), {"extras": XS}, ValueError, "extras was given"),
        (Adder(), {"extras": {"a": XS[:, 0]}}, jrnn.ShapeError, r"extras\['a'\] has shape \(4, 3"),
        (Adder(), {"context": 1.0}, jrnn.ShapeError, r"xs has batch shape \(4,\)"),
        (Adder(), {"context": "abcd"}, TypeError, "context must be an array"),
        (jrnn.GRUCell(H), {"reset_state": XS[0, 0]}, jrnn.ShapeError, "reset_state has shape"),
        (
            jrnn.Stack([jrnn.AllStates(jrnn.LSTMCell(H)), jrnn.GRUCell(H)]),
            {},
            ValueError,
            "only the last layer may",
        ),
        (
            jrnn.Bidirectional(jrnn.AllStates(jrnn.LSTMCell(H)), backward=jrnn.LSTMCell(H)),
            {},
            jrnn.ShapeError,
            "laid out alike",
        ),
        (
            type("Faulty", (Adder,), {"step": lambda _, p, s, x: (s, [x, x[0]])})(),
            {},
            jrnn.ShapeError,
            r"step\(\)\[1\]\[1\] has shape \(3,\)",
        ),
    ],
)
def test_a_slip_is_named(layer, arrays, error, message):
    with pytest.raises(error, match=message):
        shapes_of(on_scan(layer), random_params(layer, D), XS, **arrays)


# Built-in cells


@pytest.mark.parametrize(
    ("cell", "reverse"), [slow(jrnn.GRUCell(64), True), slow(jrnn.LSTMCell(H), False)]
)
def test_the_gradient_of_reset_state(cell, reverse):
    arguments = {"params": random_params(cell, D), "xs": XS, "mask": MASK, "resets": RESETS}
    arguments |= {"state": random_state(cell, (B,)), "reset_state": random_state(cell, (B,), 2)}
    result = differentiated(on_scan(cell, reverse=reverse))(arguments)
    assert_close(result, truth(cell, arguments, reverse=reverse))


def test_each_layer_of_a_stack_resets_to_its_own_part():
    layer = jrnn.Stack([jrnn.ElmanCell(H)] * 2)
    params, start = random_params(layer, D), random_state(layer, (B,))
    resets = np.broadcast_to(np.arange(T) == 2, (B, T))
    _, ys = jax.jit(on_scan(layer))(params, XS, resets=resets, reset_state=start)
    assert_close(ys[:, :2], reference.run(layer, params, XS[:, :2])[1])
    assert_close(ys[:, 2:], reference.run(layer, params, XS[:, 2:], start)[1])


def test_all_states_are_those_that_each_prefix_ends_in():
    cell = jrnn.LSTMCell(H, projection_size=2)
    params = random_params(cell, D)
    _, ys = jax.jit(on_scan(jrnn.AllStates(cell)))(params, XS, mask=MASK)
    for t in range(T):
        state, _ = reference.run(cell, params, XS[:, : t + 1], mask=MASK)
        assert_close(take(ys, np.s_[:, t]), jax.tree.map(MASK[:, t, None].__mul__, state))


def test_all_states_keep_the_states_type():
    cell = jrnn.AllStates(jrnn.GRUCell(H))
    _, ys = shapes_of(on_scan(cell, dtype=jnp.bfloat16), random_params(cell, D), XS)
    assert ys == "float32[4, 5, 3]"


@pytest.mark.slow
def test_all_states_pass_on_the_inputs_of_their_cell():
    arguments = reader_arguments()
    state, ys = jax.jit(on_scan(jrnn.AllStates(READER)))(**arguments)
    expected_state, outputs = reader_truth()[0]
    assert_close((state, ys.sum(-1)), (expected_state, outputs["sum"]))


@pytest.mark.slow
def test_outputs_that_are_keys_pass_through_masks_and_overlapping_chunks():
    class Echo(Adder):
        def step(self, params, state, x, *, extras):
            return state, [extras]

    keys = jax.random.split(jax.random.key(0), (B, T))
    _, [ys] = on_scan(Echo(), checkpoint_every=3)({}, XS, mask=MASK, extras=keys)
    assert np.array_equal(
        jax.random.key_data(ys), MASK[..., None] * np.asarray(jax.random.key_data(keys))
    )


class Passing(jrnn.LSTMCell):
    def step(self, params, state, x, *, dtype=None, dropout_mask=None):
        return super().step(params, state, x, dtype=dtype, dropout_mask=dropout_mask)


@pytest.mark.slow
def test_recurrent_dropout_reaches_a_wrapped_cell_and_a_step_that_names_its_mask(implementation):
    cell = jrnn.LSTMCell(H, recurrent_dropout=0.5)
    params, key = random_params(cell, D), jax.random.key(0)
    _, expected = on(implementation, cell)(params, XS, dropout_key=key)
    assert not np.allclose(expected, reference.run(cell, params, XS)[1], atol=0.01)
    assert_close(
        on(implementation, jrnn.AllStates(cell))(params, XS, dropout_key=key)[1].h, expected
    )
    assert_close(
        on(implementation, Passing(H, recurrent_dropout=0.5))(params, XS, dropout_key=key)[1],
        expected,
    )
