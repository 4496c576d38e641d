"""Steps that are more than two matmuls and some gates, on the kernels and in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient as stop

import jrnn
from jrnn._self_check._gate import kernel_type
from pallas_kernels.recurrence.planner import NoScheduleError, fastest, use_planner
from pallas_kernels.recurrence.schedules import SCHEDULES
from tests.cells.papers import PAPERS, PaperCell, random_arguments, spike
from tests.promotion import default_promotion
from tests.recurrence.helpers import assert_equal, normal, random_params
from tests.recurrence.python_loop import truth, with_gradients
from tests.support import assert_close, tolerance

KINDS = {kind.name: kind for kind in SCHEDULES if kind.name != "chunk"}  # see test_affine.py


def planner_for(name, seed=None):
    """Takes this kind of schedule where one fits: its best tiling, or with a seed any."""

    def planner(problem):
        try:
            best = fastest(problem, (KINDS[name],))
        except NoScheduleError:
            return fastest(problem)
        if seed is None:
            return best
        candidates = list(KINDS[name].candidates(problem))
        return candidates[np.random.default_rng(seed).integers(len(candidates))]

    return planner


def differentiate(layer, arguments, implementation, **options):
    run = functools.partial(jrnn.run, layer, implementation=implementation, **options)
    return jax.jit(functools.partial(with_gradients, run))(arguments)


def cast(arguments, dtype, names=None):
    def floats(tree):
        is_float = lambda leaf: jnp.issubdtype(leaf.dtype, jnp.floating)  # noqa: E731
        return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)

    return {
        name: floats(each) if name in (names or arguments) else each
        for name, each in arguments.items()
    }


def check(layer, arguments, dtype="float32", limit=None, **options):
    """Checks values and gradients against scan in float64, with NaN at the masked steps."""
    if "mask" in arguments:
        arguments["xs"][~arguments["mask"]] = np.nan
    arguments = cast(arguments, jnp.dtype(dtype), ["params", "xs"])
    with default_promotion():
        result = differentiate(layer, arguments, "pallas", **options)
        with jax.enable_x64(True):
            expected = differentiate(layer, cast(arguments, float), "scan", **options)
            expected = jax.tree.map(np.asarray, expected)
        assert_close(result, expected, limit or tolerance(dtype))
        if jax.default_backend() == "gpu":
            assert_equal(differentiate(layer, arguments, "pallas", **options), result)


def unrounded():
    """For steps in which TF32 could change a maximum or a spike. The simulator never rounds so."""
    return jax.default_matmul_precision("highest" if jax.default_backend() == "gpu" else None)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "name", [name if name == "normalised-gru" else slow(name) for name in PAPERS]
)
def test_a_cell_from_a_paper_equals_a_loop(kernels, name):
    cell, reverse = PAPERS[name](6), len(name) % 2 == 0
    arguments = random_arguments(cell, 3, 5, 4)
    with default_promotion(), unrounded():
        result = differentiate(cell, arguments, "pallas", reverse=reverse)
        assert_close(result, truth(cell, arguments, reverse=reverse))


VARIANTS = {
    "layer norm": jrnn.LSTMCell(37, layer_norm=True),
    "projection": jrnn.LSTMCell(70, projection_size=19),
    "reset before": jrnn.Bidirectional(jrnn.GRUCell(35, reset_after=False, layer_norm=True)),
    "lmu": jrnn.LMUCell(20, order=17, theta=9.0, memory_size=2),
    "all states": jrnn.Bidirectional(jrnn.AllStates(jrnn.LSTMCell(18))),
    "min gru": jrnn.Bidirectional(jrnn.MinGRUCell(70)),
    "narrow norm": PAPERS["normalised-gru"](2),
    "narrow projection": jrnn.LSTMCell(2, projection_size=1),
}


@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("name", "schedule", "dtype"),
    [
        ("projection", "cluster", "float32"),
        ("min gru", "thread", "float32"),
        slow("layer norm", "block", "float16"),
        slow("layer norm", "cluster", "float32"),
        slow("layer norm", "packet", "float32"),
        slow("layer norm", "step", "float32"),
        slow("projection", "counter", "float16"),
        slow("reset before", "counter", "float32"),
        slow("lmu", "packet", "float32"),
        slow("lmu", "step", "float16"),
        slow("all states", "block", "float16"),
        slow("narrow norm", "thread", "float32"),
        slow("narrow projection", "thread", "float32"),
    ],
)
def test_each_schedule_runs_several_stages(kernels, name, schedule, dtype):
    with use_planner(planner_for(schedule)):
        check(VARIANTS[name], random_arguments(VARIANTS[name], 5, 6, 3), dtype)


@pytest.mark.parametrize("schedule", [slow("cluster"), slow("step")])
def test_heads_in_both_directions(kernels, schedule):
    layer = jrnn.Bidirectional(jrnn.SLSTMCell(3 * 19, num_heads=3))
    arguments = random_arguments(layer, 3, 5, 4)
    arguments["params"] = jax.tree.map(lambda leaf: leaf / 2, arguments["params"])
    del arguments["state"], arguments["reset_state"]  # a random n may be zero
    with use_planner(planner_for(schedule)):
        check(layer, arguments)


@pytest.mark.parametrize(
    ("schedule", "batch"), [("block", 7), slow("packet", 3), slow("cluster", 2), slow("step", 3)]
)
def test_highest_precision_is_float32(kernels, schedule, batch):
    cell = jrnn.GRUCell(40)
    with jax.default_matmul_precision("highest"), use_planner(planner_for(schedule, seed=batch)):
        check(cell, random_arguments(cell, batch, 5, 3), limit=3e-6)


@pytest.mark.slow
def test_a_gpu_without_tf32_runs_float32(kernels):
    cell = jrnn.LSTMCell(40)
    with jrnn.assume_gpu("T4"), use_planner(planner_for("counter")):
        check(cell, random_arguments(cell, 3, 5, 3))


@pytest.mark.slow
def test_a_large_mean_does_not_spoil_a_variance(kernels):
    class Offset(PaperCell):
        def shapes(self, d, h):
            return {}

        def step(self, params, h, x):
            h = 300 + x + h / 2
            h = (h - h.mean(-1, keepdims=True)) / h.std(-1, keepdims=True)
            return h, h

    with use_planner(planner_for("packet")):
        check(Offset(45), random_arguments(Offset(45), 3, 4, 45), limit=3e-4)


@jax.custom_jvp
def soft_spike(excess, sharpness):
    return spike(excess)


soft_spike.defjvp(lambda xs, ts: (spike(xs[0]), (ts[0] * xs[1] + ts[1] * xs[0]) / (1 + xs[0] ** 2)))


class Oddities(PaperCell):
    """Integers, booleans, a scalar in a custom rule, maxout, a row's gate, and a delay line."""

    def shapes(self, d, h):
        return {"input": (d, 2 * h), "recurrent": (h, 2 * h), "sharpness": (), "gate": (h,)}

    def initial_state(self, batch_shape, *, dtype=jnp.float32):
        zeros = jnp.zeros((*batch_shape, self.size), dtype)
        return zeros, jnp.zeros(batch_shape, jnp.int32), zeros > 0, jnp.tile(zeros, 12)

    def step(self, params, state, x):
        h, count, fired, line = state
        total = (x @ params["input"] + h @ params["recurrent"]).reshape(len(h), -1, 2).max(-1)
        spikes = soft_spike(total - 0.3, params["sharpness"])
        gate = jax.nn.sigmoid(h @ params["gate"] + jnp.einsum("bh,bh->b", h, total))[:, None]
        h = jnp.where(fired, 0, gate * jnp.tanh(total)) + spikes * line[:, -self.size :] / 2
        count += (spikes > 0).sum(-1, dtype=jnp.int32)
        line = jnp.concatenate([h[:, :1], line[:, :-1] * 0.9], -1)
        return (h, count, spikes > 0, line), {"h": h, "fired": fired, "count": count}


@pytest.mark.parametrize("schedule", [slow("cluster"), slow("step")])
def test_oddities(kernels, schedule):
    cell = Oddities(18)
    state = list(cell.initial_state((3,)))
    state[0], state[3] = normal(3, 18), normal(3, 12 * 18)
    arguments = random_arguments(cell, 3, 4, 2) | {"state": tuple(state)}
    del arguments["reset_state"]
    with jax.default_matmul_precision("highest"), use_planner(planner_for(schedule)):
        check(cell, arguments)


def mean(x):
    return x.mean(-1, keepdims=True)


# What a step may do with its parameters p, a state (a, b), and `x · W`.
CORNERS = {
    "tied weights": lambda p, a, b, x: ((jnp.tanh(jnp.tanh(a @ p + x) @ p.T), b), a),
    "a swap, and no output": lambda p, a, b, x: ((b, a + x), ()),
    "a constant state": lambda p, a, b, x: ((jnp.ones_like(a), b), (x, a * x)),
    "stopped gradients": lambda p, a, b, x: ((stop(a) @ p + b @ stop(p), stop(x)), a),
    "a scaled distance from another's mean": lambda p, a, b, x: (
        (jnp.tanh(x + mean(a + mean(x) * (a - mean(b)))), jnp.tanh(a @ p)),
        mean(b * (a - mean(a))) * a,
    ),
    "a sum of nothing but centred terms": lambda p, a, b, x: (
        (jnp.tanh(x + a @ p + mean(mean(b) * (a - mean(a)))), a),
        a * b,
    ),
    "a variance about another's mean": lambda p, a, b, x: (
        (jnp.tanh(x + a @ p) * mean((a - mean(b)) ** 2), a),
        a,
    ),
    "integers": lambda p, a, b, x: ((a + 1, b), a.astype(x.dtype)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CORNERS)
def test_corners(kernels, name):
    class Corner(PaperCell):
        def shapes(self, d, h):
            return {"input": (d, h), "recurrent": (h, h)}

        def initial_state(self, batch_shape, *, dtype=jnp.float32):
            return (jnp.ones((*batch_shape, self.size), "i4" if name == "integers" else dtype),) * 2

        def step(self, params, state, x):
            return CORNERS[name](params["recurrent"], *state, x @ params["input"])

    arguments = random_arguments(Corner(8), 3, 4, 3)
    if name == "integers":
        del arguments["state"], arguments["reset_state"]
    check(Corner(8), arguments)


@pytest.mark.parametrize(
    ("layer", "schedule"),
    [
        (jrnn.GRUCell(5), "block"),
        slow(jrnn.Bidirectional(jrnn.LSTMCell(20, layer_norm=True)), "packet"),
        slow(jrnn.SLSTMCell(8, num_heads=2), "step"),
        slow(jrnn.ElmanCell(2), "thread"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_many_sets_of_weights_are_one_launch(kernels, layer, schedule):
    params = jax.tree.map(
        lambda *sets: np.stack(sets).reshape(2, 3, *sets[0].shape),
        *(random_params(layer, 3, seed) for seed in range(6)),
    )
    xs, lengths, launched = normal(3, 5, 4, 3), np.int32([4, 0, 3, 1, 4]), []

    def planner(problem):
        launched.append(problem.weight_sets)
        return planner_for(schedule)(problem)

    def train(implementation, params, xs):
        run = functools.partial(jrnn.run, layer, lengths=lengths, implementation=implementation)
        return with_gradients(run, {"params": params, "xs": xs})

    def mapped(implementation):
        function = jax.vmap(jax.vmap(functools.partial(train, implementation)), (0, None))
        return jax.jit(function)(params, xs)

    with use_planner(planner):
        assert_close(mapped("pallas"), mapped("scan"), 2 * tolerance())
    assert launched.count(6) == 2


def test_many_sets_of_weights_may_leave_fewer_partial_sums_than_one(kernels):
    layer, xs, left = jrnn.GRUCell(256), normal(2, 2, 3, 3), {}
    params = jax.tree.map(
        lambda *sets: np.stack(sets), *(random_params(layer, 3, n) for n in (0, 1))
    )

    def planner(problem):
        schedule = planner_for("counter" if problem.weight_sets == 1 else "step")(problem)
        if problem.backward:
            left[problem.weight_sets] = schedule.config.summed_rows
        return schedule

    def mapped(implementation):
        function = functools.partial(differentiate, layer, implementation=implementation)
        return jax.vmap(function)({"params": params, "xs": xs})

    with use_planner(planner):
        assert_close(mapped("pallas"), mapped("scan"), 2 * tolerance())
    assert left[2] < left[1]


def test_many_sets_of_weights_may_cut_their_gradients_into_fewer_pieces_than_one(kernels):
    layer, xs = jrnn.GRUCell(64), normal(8, 128, 64)
    keys = jax.random.split(jax.random.key(0), 64)
    params = jax.eval_shape(jax.vmap(lambda key: layer.init(key, 64)), keys)

    def loss(params):
        return jrnn.run(layer, params, xs, implementation="pallas")[1].sum()

    gradients = jax.jit(jax.vmap(jax.grad(loss))).lower(params).out_info
    assert jax.tree.map(np.shape, gradients) == jax.tree.map(np.shape, params)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "batch", "dtype"),
    [
        (jrnn.LSTMCell(256, layer_norm=True), 32, "bfloat16"),
        (jrnn.LSTMCell(1000, layer_norm=True), 100, "float32"),
        (jrnn.LSTMCell(1024, projection_size=512), 32, "float32"),
        (jrnn.LSTMCell(2100, projection_size=300), 130, "float16"),
        (jrnn.Bidirectional(jrnn.GRUCell(300, reset_after=False)), 67, "float16"),
        (jrnn.LMUCell(212, order=256, theta=784.0), 100, "float32"),
        (jrnn.MinGRUCell(5000), 33, "bfloat16"),
    ],
    ids=str,
)
def test_large_variants_equal_scan(layer, batch, dtype):
    check(layer, random_arguments(layer, batch, 21, 16), kernel_type(dtype))
