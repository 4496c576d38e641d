"""The planner always finds a schedule that its target can run, and takes each where it should."""

import itertools

import numpy as np
import pytest

from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.planner import choose_schedule, use_planner
from pallas_kernels.recurrence.problem import Problem
from pallas_kernels.recurrence.schedules import SCHEDULES, BlockSchedule, ClusterSchedule
from pallas_kernels.target import GPUS, TARGETS, Feature, Target


def problem(batch, hidden, dtype="bfloat16", backward=False, gates=4, gpu="H100"):
    return Problem(batch, 1, hidden, gates, np.dtype(dtype), backward, 15, TARGETS[gpu])


def random_problem(seed):
    random = np.random.default_rng(seed)

    def up_to(most):
        return round(most ** random.random())

    capability, _, kib = list(GPUS.values())[seed % len(GPUS)]
    sms = int(random.choice([up_to(200), random.integers(1, 201)]))
    dtype = np.dtype(random.choice(["float32", "bfloat16", "float16"]))
    gates, directions, backward = up_to(12), up_to(2), bool(random.integers(2))
    words = gates * dtype.itemsize // 2 + int(random.integers(8))
    sizes = up_to(20_000), directions, up_to(8192), gates
    return Problem(*sizes, dtype, backward, words, Target.of(capability, sms, 1024 * kib))


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_any_problem_gets_a_schedule_that_fits_and_is_resident(first):
    for each in map(random_problem, range(first, 2 * first + 150)):
        schedule, target = choose_schedule(each), each.target
        config, grid = schedule.config, schedule.grid
        assert config.blocks * config.unit_tiles * 16 >= each.hidden, schedule
        assert 4 * grid.shared_words < target.shared_bytes, schedule
        assert grid.threads * 255 <= 65536, schedule  # so a block fits on an SM
        assert grid.cluster <= (min(16, target.sms) if target.has(Feature.CLUSTERS) else 1), (
            schedule
        )
        assert schedule.name == "step" or config.blocks <= target.sms, schedule


@pytest.mark.parametrize(("gpu", "largest"), [("H100", 1024), ("A100", 1024), ("L4", 640)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_at_a_small_batch_the_weights_stay_on_chip(gpu, largest, dtype):
    sizes = itertools.product([1, 3, *range(16, largest + 1, 16)], (False, True))
    problems = [problem(1, hidden, dtype, backward, gpu=gpu) for hidden, backward in sizes]
    assert "step" not in {choose_schedule(each).name for each in problems}


def test_the_planner_uses_every_schedule():
    sizes = itertools.product([1, 32, 1024], [1, 64, 256, 1024])
    problems = [problem(*size, gpu=gpu) for size in sizes for gpu in ("H100", "A100")]
    assert {type(choose_schedule(each)) for each in problems} == set(SCHEDULES)


def test_weights_that_fit_on_no_chip_take_the_step_schedule():
    assert choose_schedule(problem(1, 1024, "float32", gates=16)).name == "step"


def test_inputs_that_overflow_the_thread_schedule_take_another():
    crowded = Problem(5000, 1, 2, 60, np.dtype("float32"), True, 242, TARGETS["H100"])
    assert choose_schedule(crowded).name != "thread"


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
