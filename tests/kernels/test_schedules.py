"""Every schedule of the recurrence kernels against scan in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from jrnn import _platform
from jrnn._self_check._gate import kernel_type
from pallas_kernels.recurrence.codegen.step_range import FEWEST_TO_SKIP
from pallas_kernels.recurrence.planner import use_planner
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.schedules import SCHEDULES
from pallas_kernels.target import TARGETS, Feature, current_target, pin_target
from tests.recurrence.helpers import (
    MinimalCell,
    TraceCell,
    assert_equal,
    differentiator,
    in_float64,
    normal,
    random_params,
    random_state,
)
from tests.support import assert_close, tolerance

KINDS = {kind.name: kind for kind in SCHEDULES if kind.name != "chunk"}  # see test_affine.py

# name: layer, batch, dtype, and the config's blocks, rows, warps, idle warps, split-K and weight
# registers. The name's first word is the schedule's.
FORCED = {
    "thread": (jrnn.Bidirectional(jrnn.GRUCell(1)), 5, "float32", (1, 2)),
    "thread pair": (jrnn.LSTMCell(2, peephole=True), 3, "bfloat16", (1, 1)),
    "block": (jrnn.GRUCell(19), 3, "float32", (1, 2, 8, 4, 2)),
    "block many rows": (jrnn.LSTMCell(34), 13, "float16", (1, 12, 4, 0, 1, 16)),
    "cluster": (jrnn.Bidirectional(TraceCell(37)), 7, "float32", (3, 6, 8, 4, 1)),
    "cluster 16-bit": (jrnn.GRUCell(50), 5, "bfloat16", (2, 4, 4, 0, 2, 8)),
    "packet": (jrnn.Bidirectional(MinimalCell(43)), 7, "float32", (3, 6, 8, 4, 1, 8)),
    "packet 16-bit": (jrnn.GRUCell(51), 5, "bfloat16", (2, 2, 4, 0, 2)),
    "packet large message": (jrnn.ElmanCell(150), 19, "float16", (5, 16, 4)),
    "counter": (jrnn.Bidirectional(MinimalCell(41)), 5, "float32", (3, 2, 4, 0, 1, 8)),
    "counter 16-bit": (jrnn.LSTMCell(49), 11, "float16", (2, 10, 8, 4, 2)),
    "team": (jrnn.Bidirectional(MinimalCell(57)), 5, "float32", (4, 2, 4, 0, 1, 8)),
    "team in turns": (jrnn.LSTMCell(85), 21, "float16", (6, 8, 8, 0, 2, 0)),
    "team of one": (jrnn.GRUCell(37, reset_after=False), 7, "bfloat16", (3, 2, 4, 0, 1)),
    "team with reductions": (
        jrnn.LSTMCell(60, layer_norm=True, projection_size=33),
        7,
        "float32",
        (4, 2, 4, 0, 1, 4),
    ),
    "team of warpgroups": (jrnn.GRUCell(150), 19, "float32", (10, 16, 8, 0, 2, 8)),
    "team of warpgroups in turns": (jrnn.LSTMCell(85), 41, "bfloat16", (6, 24, 8, 0, 1, 4)),
    "team of warpgroups with spare warps": (jrnn.LSTMCell(60), 9, "float16", (4, 8, 8, 0, 2, 8)),
    "team of warpgroups with pieces": (jrnn.LSTMCell(150), 45, "float32", (5, 40, 8, 0, 1, 8)),
    "team of warpgroups with split pieces": (
        jrnn.GRUCell(250, reset_after=False),
        9,
        "float32",
        (8, 8, 8, 0, 2, 8),
    ),
    "team of clusters": (jrnn.Bidirectional(jrnn.GRUCell(120)), 7, "bfloat16", (8, 4, 8, 0, 2)),
    "team of clusters in turns": (jrnn.LSTMCell(60), 21, "float32", (4, 8, 8, 0, 1, 8)),
    "team of clusters of warpgroups": (jrnn.LSTMCell(250), 30, "float16", (8, 16, 8, 0, 1, 8)),
    "warpgroup": (jrnn.LSTMCell(60), 70, "bfloat16", (4, 64)),
    "warpgroup in teams": (jrnn.Bidirectional(jrnn.GRUCell(107)), 131, "float32", (8, 64)),
    "step": (jrnn.Bidirectional(TraceCell(35)), 7, "float32", (2, 3)),
    "step 16-bit": (jrnn.GRUCell(131), 5, "float16", (1, 2)),
}
IN_PIECES = {"by_warpgroups": True, "pieces_held": 2}
# The other fields of some cases' configs.
NAMED_FIELDS = {
    "thread": {"tile_pairs": 1},
    "thread pair": {"tile_pairs": 1},
    "team": {"team": 2, "streamed": 1},
    "team in turns": {"team": 3, "row_sets": 2, "streamed": 2},
    "team of one": {"team": 1, "row_sets": 2},
    "team with reductions": {"team": 2, "row_sets": 2, "streamed": 3},
    "team of warpgroups": {"team": 1, "streamed": 2, "by_warpgroups": True},
    "team of warpgroups in turns": {"team": 3, "row_sets": 2, "by_warpgroups": True},
    "team of warpgroups with spare warps": {"team": 2, "row_sets": 2, "by_warpgroups": True},
    "team of warpgroups with pieces": {"team": 1, "streamed": 3, "prefetch": 1, **IN_PIECES},
    "team of warpgroups with split pieces": {"team": 1, "prefetch": 1, **IN_PIECES},
    "team of clusters": {"team": 4, "teams_are_clusters": True},
    "team of clusters in turns": {"team": 2, "row_sets": 2, "teams_are_clusters": True},
    "team of clusters of warpgroups": {"team": 2, "teams_are_clusters": True, **IN_PIECES},
    "warpgroup": {"team": 1, "row_sets": 2},
    "warpgroup in teams": {"team": 2, "row_sets": 2},
}


def planner_for(name, fields, asked=None):
    """A planner that takes this schedule and config, and notes the problems that it was given."""
    kind, options = KINDS[name.split()[0]], NAMED_FIELDS.get(name, {})

    def planner(problem):
        if asked is not None:
            asked.add(problem.backward)
        return kind(Config(problem, *fields, **options))

    return planner


def random_problem(layer, batch, steps, inputs, dtype, kinds=("mask", "resets"), seed=0):
    random = np.random.default_rng(seed)
    choices = {
        "lengths": random.integers(0, steps + 1, batch),
        "mask": random.random((batch, steps)) < 0.8,
        "resets": random.random((batch, steps)) < 0.1,
    }
    arrays = {kind: choices[kind] for kind in kinds}
    xs = normal(batch, steps, inputs)
    if "mask" in arrays:
        xs[~arrays["mask"]] = np.nan
    params, xs = jax.tree.map(lambda x: x.astype(dtype), (random_params(layer, inputs), xs))
    return (params, xs, random_state(layer, (batch,))), arrays


def check(layer, arguments, arrays, **options):
    """Checks values and gradients, and that they are the same bits each time."""
    fused = differentiator(layer, implementation="pallas", **options)
    on_scan = differentiator(layer, implementation="scan", **options)
    results = fused(*arguments, **arrays)
    assert_close(results, in_float64(on_scan, *arguments, **arrays), tolerance(arguments[1].dtype))
    for _ in range(3 if jax.default_backend() == "gpu" else 0):
        assert_equal(fused(*arguments, **arrays), results)


def runs_on(target, name):
    """Whether a target has what a case of `FORCED` needs."""
    has_clusters = target.max_cluster > 1
    if "warpgroup" in name or "clusters" in name:
        return target.has(Feature.WARPGROUP_MMA)
    has_type = FORCED[name][2] != "bfloat16" or target.multiplies("bfloat16")
    return has_type and (has_clusters or not name.startswith("cluster"))


def check_forced(name):
    """Checks a case, or that it is refused if the target lacks what it needs."""
    (layer, batch, dtype, fields), asked = FORCED[name], set()
    with use_planner(planner_for(name, fields, asked)):
        problem = random_problem(layer, batch, 7, 3, dtype)
        if runs_on(current_target(), name):
            check(layer, *problem)
            assert asked == {False, True}
        else:
            with pytest.raises(ValueError, match=r"doesn't fit its target|not bfloat16"):
                check(layer, *problem)


@pytest.mark.default_flags
@pytest.mark.parametrize(
    "name",
    [name if name in KINDS else pytest.param(name, marks=pytest.mark.slow) for name in FORCED],
)
def test_each_schedule_equals_scan(kernels, name):
    check_forced(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        ("A100", "counter"),
        ("A100", "cluster"),
        ("A100", "team with reductions"),
        ("T4", "team in turns"),
        ("T4", "counter 16-bit"),
        ("T4", "block"),
        ("T4", "packet large message"),
        ("T4", "block many rows"),
        ("T4", "step 16-bit"),
        ("RTX5090", "cluster 16-bit"),
    ],
)
def test_each_schedule_equals_scan_with_other_instructions(kernels, gpu, name):
    with jrnn.assume_gpu(gpu):
        check_forced(name)


@pytest.mark.parametrize(
    "name",
    [
        "block",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "thread",
                "cluster",
                "packet",
                "counter",
                "team in turns",
                "warpgroup",
                "step",
            )
        ),
    ],
)
def test_blocks_that_skip_padding_equal_scan(kernels, name):
    """Rows are padded on the right, on the left, on both heads, or are all padding."""
    layer, batch, dtype, fields = FORCED[name]
    arguments, _ = random_problem(layer, batch, FEWEST_TO_SKIP, 3, dtype, kinds=())
    spans = np.resize([(3, 9), (2, 5), (0, 0), (0, 0), (0, 4), (27, 32), (6, 7)], (batch, 2))
    spans[16:] = 0
    time = np.arange(FEWEST_TO_SKIP)
    mask = (spans[:, :1] <= time) & (time < spans[:, 1:])
    resets = np.zeros_like(mask)
    resets[0, 12] = True  # in the padding, where it still counts
    arguments[1][~mask] = np.nan
    if not runs_on(current_target(), name):
        pytest.skip("this GPU lacks what the case needs")
    with use_planner(planner_for(name, fields)):
        check(layer, arguments, {"mask": mask, "resets": resets})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["packet", "step"])
def test_recurrent_dropout_crosses_blocks_and_launches(kernels, name):
    cell = jrnn.GRUCell(21, recurrent_dropout=0.4)
    arguments, arrays = random_problem(cell, 3, 4, 2, "float32")
    with use_planner(planner_for(name, (2, 2))):
        fused, on_scan = (
            differentiator(cell, implementation=each, dropout_key=jax.random.key(0))(
                *arguments, **arrays
            )
            for each in ("pallas", "scan")
        )
    assert_close(fused, on_scan, tolerance("float32"))


def lowered_for_cuda(name, monkeypatch):
    if jax.__version_info__ < (0, 11, 2):
        pytest.skip("the kernels need JAX 0.11.2")
    monkeypatch.setattr(_platform, "unsupported_reason", lambda: None)
    layer, batch, dtype, fields = FORCED[name]
    arguments, arrays = random_problem(layer, batch, 11, 3, dtype)
    with pin_target(TARGETS["H100"]), use_planner(planner_for(name, fields)):
        traced = differentiator(layer, implementation="pallas").trace(*arguments, **arrays)
        return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", [*KINDS, "team of warpgroups in turns"])
def test_each_schedule_lowers_for_cuda(name, monkeypatch):
    text = lowered_for_cuda(name, monkeypatch)
    kernels = sum("@mosaic_gpu" in line and "recurrence_" in line for line in text.splitlines())
    assert kernels == (4 if name.startswith("step") else 2)  # a first step has a kernel of its own


def test_a_program_is_the_same_whatever_was_lowered_before(monkeypatch):
    """Else JAX's persistent cache would miss it in a run whose lengths come in another order."""
    assert len({lowered_for_cuda("block", monkeypatch) for _ in range(2)}) == 1


class SpikingCell(jrnn.GatedCell):
    num_gates = 1

    def gates(self, unit_params, state, from_input, from_hidden):
        potential = 0.9 * state + from_input[0] + from_hidden[0]
        return potential * (1 - (potential > 1).astype(potential.dtype))


@pytest.mark.parametrize("dtype", [pytest.param("bfloat16", marks=pytest.mark.bfloat16), "float16"])
def test_backward_takes_the_branch_that_forward_took(kernels, dtype):
    """Rows 0 and 1 spike only by less than 16 bits can tell: by their input, and by their state."""
    tiny = 2.0**-12
    params = {
        "input_kernel": np.ones((2, 4), dtype),
        "recurrent_kernel": np.zeros((4, 4), dtype),
        "bias": np.zeros(4, dtype),
    }
    xs = np.array([[[1, tiny]], [[0, 0]], [[0.5, 0]]], dtype)
    state = np.float32([[0] * 4, [(1 + 2**-20) / 0.9] * 4, [0] * 4])

    def total(state):
        return jrnn.run(SpikingCell(4), params, xs, state, implementation="pallas")[0].sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(state)
    assert value == 2
    np.testing.assert_array_equal(gradient, np.float32([[0] * 4, [0] * 4, [0.9] * 4]))


def test_64_bit_mode_changes_nothing(kernels):
    cell = jrnn.GRUCell(6)
    with jax.enable_x64(True):
        check(cell, *random_problem(cell, 3, 4, 2, "float32"))


@pytest.mark.slow
def test_long_rows_that_are_padded_for_alignment_equal_scan(kernels):
    layer = jrnn.Bidirectional(jrnn.GRUCell(129))
    check(layer, *random_problem(layer, 3, 4, 130, "float32"))


def test_more_steps_than_32_bits_count_are_refused(kernels):
    cell = jrnn.GRUCell(1)
    xs = jax.ShapeDtypeStruct((2**16, 2**15, 1), jnp.float32)
    with pytest.raises(jrnn.UnsupportedError, match="B · T"):
        jrnn.explain(jrnn.run, cell, random_params(cell, 1), xs, implementation="pallas")


def test_more_steps_than_that_under_vmap_take_scan_with_a_warning(kernels):
    cell = jrnn.GRUCell(1)
    xs = jax.ShapeDtypeStruct((2**6, 2**10, 2**15, 1), jnp.float32)
    mapped = jax.jit(jax.vmap(functools.partial(jrnn.run, cell, random_params(cell, 1))))
    with pytest.warns(jrnn.FallbackWarning, match="under vmap.*B · T"):
        assert "stablehlo.while" in mapped.lower(xs).as_text()


HIDDEN_SIZES = [1, 2, 3, 15, 16, 17, 31, 33, 63, 64, 65, 96, 127, 128, 129, 200, 255, 257, 320]
HIDDEN_SIZES += [383, 511, 513, 650, 768, 769, 1023, 1024]
BATCHES = [1, 2, 3, 5, 7, 8, 9, 15, 17, 31, 33, 64, 67, 131, 133, 265, 500]
CELLS = [
    jrnn.LSTMCell,
    jrnn.GRUCell,
    jrnn.ElmanCell,
    functools.partial(jrnn.LSTMCell, peephole=True, forget_bias=1.0, use_bias=False),
    TraceCell,
]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5 * len(HIDDEN_SIZES)))
def test_awkward_sizes_equal_scan(seed):
    random = np.random.default_rng(seed)
    kind, size = divmod(seed, len(HIDDEN_SIZES))
    cell = CELLS[kind](HIDDEN_SIZES[size])
    layer = jrnn.Bidirectional(cell) if random.random() < 0.3 else cell
    sizes = [int(random.choice(each)) for each in (BATCHES, [1, 2, 3, 7, 8, 9, 17], [1, 5, 32])]
    dtype = kernel_type(random.choice(["float32", "bfloat16", "float16"]))
    kinds = [kind for kind in ("lengths", "mask", "resets") if random.random() < 0.4]
    problem = random_problem(layer, *sizes, dtype, kinds, seed)
    check(layer, *problem, reverse=bool(random.random() < 0.3))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "hidden"), [(32, 64), (32, 256), (64, 512), (300, 1024)])
def test_long_sequences_equal_scan(batch, hidden):
    """Enough steps, and more block groups than can run at once, for a race or a hang to show."""
    layer = jrnn.Bidirectional(jrnn.GRUCell(hidden))
    check(layer, *random_problem(layer, batch, 12_000 // batch, 8, kernel_type("bfloat16")))


@pytest.mark.gpu
@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("cell", "batch", "dtype"),
    [
        (jrnn.LSTMCell(320), 500, "float32"),
        (jrnn.LSTMCell(1024), 256, "float32"),
        (jrnn.LSTMCell(768), 700, "bfloat16"),
        (jrnn.Bidirectional(jrnn.GRUCell(901)), 360, "float32"),
        (jrnn.LSTMCell(1025), 3, "float32"),
        (jrnn.LSTMCell(1150), 80, "bfloat16"),
        (jrnn.Bidirectional(jrnn.GRUCell(1537)), 9, "float16"),
        (jrnn.LSTMCell(2048), 32, "bfloat16"),
        (jrnn.GRUCell(2176), 2, "float32"),
        (jrnn.ElmanCell(8191), 5, "bfloat16"),
    ],
    ids=str,
)
def test_large_cells_equal_scan(cell, batch, dtype):
    check(cell, *random_problem(cell, batch, 11, 5, kernel_type(dtype)))


class WideCell(jrnn.GatedCell):
    num_gates = 10

    def gates(self, unit_params, state, from_input, from_hidden):
        return sum(jnp.tanh(x + h) for x, h in zip(from_input, from_hidden, strict=True)) / 10


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "cell", [jrnn.LSTMCell(1024, peephole=True), jrnn.GRUCell(901), WideCell(800)]
)
def test_large_batches_of_large_cells_equal_scan(cell, dtype):
    """The planner's own choice, with more steps than are unrolled."""
    check(cell, *random_problem(cell, 1001, 13, 133, kernel_type(dtype)))
