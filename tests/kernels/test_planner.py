"""The planner always finds a schedule that its target can run, and takes each where it should."""

import dataclasses
import itertools

import numpy as np
import pytest

from pallas_kernels.recurrence.ir.operations import FLOAT, Product
from pallas_kernels.recurrence.planner import choose_schedule, use_planner
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.problem import Problem, StageShape
from pallas_kernels.recurrence.schedules import (
    SCHEDULES,
    BlockSchedule,
    ChunkSchedule,
    ClusterSchedule,
)
from pallas_kernels.target import GPUS, TARGETS, Feature, Target

# The planner's time goes to the tilings that it tries, about 0.3 ms each.
MOST_TILINGS = 20_000


def transposed(product):
    return dataclasses.replace(product, inner=product.outer, outer=product.inner, transposed=True)


def problem(batch, hidden, dtype="bfloat16", backward=False, gates=4, gpu="H100"):
    """A pass of a cell with one recurrent matrix, and otherwise like an LSTM."""
    product = Product("recurrent", (hidden,), (hidden,) * gates, np.dtype(dtype))
    return Problem(
        backward=backward,
        weight_sets=1,
        batch=batch,
        heads=1,
        widths=(hidden,),
        stages=(StageShape((transposed(product) if backward else product,)),),
        alignment=16 // product.dtype.itemsize,
        input_words=15,
        slices=2 * gates + 2,
        vectors=0,
        operations=40,
        target=TARGETS[gpu],
    )


def random_problem(seed):
    """Up to five stages of any kind. In one problem of ten, units never mix."""
    random = np.random.default_rng(seed)

    def up_to(most):
        return round(most ** random.random())

    def sometimes(value, otherwise):
        return value if random.random() < 0.3 else otherwise

    capability, _, kib = list(GPUS.values())[seed % len(GPUS)]
    sms = int(random.choice([up_to(200), random.integers(1, 201)]))
    dtype = np.dtype(random.choice(["float32", "bfloat16", "float16"]))
    widths = sorted({up_to(sometimes(8192, 1024)) for _ in range(up_to(3))})
    names = map("weights {}".format, itertools.count())

    def some_slices(most):
        return tuple(random.choice(widths, up_to(most)).tolist())

    def product():
        rounded = Product(next(names), some_slices(2), some_slices(sometimes(12, 4)), dtype)
        return sometimes(dataclasses.replace(rounded, dtype=FLOAT, exact=True), rounded)

    def stage(backward):
        reduction_words = sometimes(up_to(12), 0)
        products = [product() for _ in range(up_to(3) - bool(reduction_words))]
        products = tuple(transposed(p) if backward else p for p in products)
        return StageShape(products, reduction_words, tuple(widths) if seed % 7 == 3 else ())

    backward = bool(random.integers(2))
    stages = tuple(stage(backward) for _ in range(up_to(5) if seed % 10 else 0))
    return Problem(
        backward=backward,
        weight_sets=sometimes(up_to(2048), 1),
        batch=up_to(sometimes(20_000, 64)),
        heads=up_to(2) * sometimes(up_to(16), 1),  # directions times heads
        widths=tuple(widths),
        stages=stages or (StageShape(),),
        alignment=16 // dtype.itemsize,
        input_words=up_to(sometimes(128, 24)),
        slices=up_to(sometimes(128, 24)),
        vectors=up_to(32) - 1,
        operations=up_to(3000),
        target=Target.of(capability, sms, 1024 * kib),
    )


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 200), marks=pytest.mark.slow)])
def test_any_problem_soon_gets_a_schedule_that_fits_and_is_resident(seeds, monkeypatch):
    tried, check = [], Config.__post_init__
    monkeypatch.setattr(Config, "__post_init__", lambda self: (tried.append(None), check(self)))
    for each in map(random_problem, seeds):
        tried.clear()
        schedule, target = choose_schedule(each), each.target
        assert len(tried) <= MOST_TILINGS, each
        config, grid = schedule.config, schedule.grid
        assert config.blocks * config.unit_tiles * 16 >= each.width, schedule
        assert (
            grid.blocks * config.rows >= config.blocks * each.weight_sets * each.batch * each.heads
        )
        assert 4 * grid.shared_words < target.shared_bytes, schedule
        assert grid.threads * 255 <= 65536, schedule  # so a block fits on an SM
        assert grid.cluster <= (min(16, target.sms) if target.has(Feature.CLUSTERS) else 1), (
            schedule
        )
        blocks_wait = schedule.name not in ("thread", "step")
        assert not blocks_wait or config.blocks <= target.sms, schedule


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "largest"), [("H100", 1024), ("A100", 1024), ("L4", 640)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_at_a_small_batch_the_weights_stay_on_chip(gpu, largest, dtype):
    sizes = itertools.product([1, 3, *range(largest, 0, -16)], (False, True))
    problems = [problem(1, hidden, dtype, backward, gpu=gpu) for hidden, backward in sizes]
    assert "step" not in {choose_schedule(each).name for each in problems}


@pytest.mark.slow
def test_the_planner_uses_every_schedule_that_an_lstm_can_take():
    sizes = itertools.product([1, 64, 1024], [1, 64, 256, 650, 1024])
    problems = [problem(*size, gpu=gpu) for size in sizes for gpu in ("H100", "A100")]
    assert {type(choose_schedule(each)) for each in problems} == set(SCHEDULES) - {ChunkSchedule}


def test_weights_that_fit_on_no_chip_are_streamed_and_far_more_take_the_step_schedule():
    assert choose_schedule(problem(32, 2048, "float32")).config.streamed > 0
    assert choose_schedule(problem(32, 4096, "float32")).name == "step"


def test_inputs_that_overflow_the_thread_schedule_take_another():
    roomy = problem(5000, 2, "float32", backward=True)
    assert choose_schedule(roomy).name == "thread"
    assert choose_schedule(dataclasses.replace(roomy, input_words=2000)).name != "thread"


def test_an_impossible_config_is_refused():
    with pytest.raises(ValueError, match="can't follow"):
        Config(problem(8, 64), split_k=3)


@pytest.mark.parametrize(
    ("kind", "options", "gpu"),
    [
        (BlockSchedule, {"rows": 5}, "H100"),
        (BlockSchedule, {"weight_registers": 0}, "L4"),
        (ClusterSchedule, {"blocks": 2}, "A100"),
    ],
)
def test_a_schedule_that_does_not_fit_is_never_launched(kind, options, gpu):
    planner = use_planner(lambda problem: kind(Config(problem, **options)))
    with planner, pytest.raises(ValueError, match="doesn't fit its target"):
        choose_schedule(problem(8, 128, gpu=gpu))
