"""Kernels finish while other work, such as a collective, holds up to half of the GPU's SMs.

Blocks take their places in the order in which they start, so a launch finishes exactly if the free
SMs have room for one whole group of blocks that wait for each other.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from jrnn._self_check._gate import kernel_type
from pallas_kernels import ctc, target
from pallas_kernels.recurrence.planner import choose_schedule, use_planner
from pallas_kernels.recurrence.schedules import PacketSchedule
from pallas_kernels.target import TARGETS, Target
from tests.kernels import test_planner
from tests.recurrence.helpers import normal, random_params
from tests.support import assert_close, tolerance
from tests.transforms.held_sms import holding
from tests.transforms.problems import B, D, Problem, run_losses
from tests.transforms.table import TABLE

DATA_PARALLEL = [name for name, row in TABLE.items() if row.data_parallel]


@functools.cache
def four_tiles():
    """A cell that up to four blocks can share."""
    cell = jrnn.ElmanCell(64)
    return Problem(functools.partial(run_losses, cell), random_params(cell, D), normal(B, 3, D), {})


@pytest.mark.parametrize("transform", ["grad", *DATA_PARALLEL])
def test_only_a_program_on_several_devices_leaves_sms_free(transform, kernels):
    groups = []

    def largest_group(problem):
        schedule = max(PacketSchedule.candidates(problem), key=lambda each: each.config.blocks)
        groups.append(schedule.config.blocks)
        return schedule

    case, spans = four_tiles(), transform in DATA_PARALLEL and jax.device_count() >= 4
    function, arguments, expected = TABLE[transform].build(
        functools.partial(case.losses, "pallas"), case
    )
    staged = function if hasattr(function, "lower") else jax.jit(function)
    with target.assume_target(Target.of((8, 0), 4, 2**16)), use_planner(largest_group):
        compiled = staged.lower(*arguments).compile()
    assert groups[-2:] == [2 if spans else 4] * 2  # those before were planned only for their types
    assert_close(compiled(*arguments), expected)


@pytest.mark.parametrize(
    "gpu",
    [name if name == "A100" else pytest.param(name, marks=pytest.mark.slow) for name in TARGETS],
)
def test_half_of_the_sms_have_room_for_any_group(gpu):
    half = TARGETS[gpu].sms / 2
    for hidden, backward in itertools.product([512, 1536, 2048], (False, True)):
        alone = test_planner.problem(64, hidden, "float16", backward, gpu=gpu)
        schedule = choose_schedule(
            dataclasses.replace(alone, target=alone.target.beside_other_work())
        )
        assert schedule.name == "step" or schedule.config.blocks <= half
        # However the free SMs are spread over eight groups of SMs, one has room for a cluster.
        assert 8 * (schedule.grid.cluster - 1) < half


@pytest.mark.parametrize("gpu", TARGETS)
def test_so_have_they_for_a_row_of_ctc(gpu):
    with target.sharing_gpu(), target.pin_target(TARGETS[gpu]):
        for labels in range(1, 3500 if gpu == "T4" else 31_760, 50):
            assert 2 * ctc.Tiling.choose(32, labels, np.float32).blocks <= TARGETS[gpu].sms / 2


def test_a_client_of_mps_leaves_sms_free(monkeypatch, tmp_path):
    monkeypatch.setattr(Target, "of_device", lambda _: TARGETS["T4"])
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    assert target.current_target().free_sms == 40
    (tmp_path / "control").touch()
    assert target.current_target().free_sms == 20


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [512, 1536])
def test_training_finishes_while_another_stream_holds_sms(hidden):
    """Alone on an H100, these take a cluster of 16 and a group of 96."""
    cell, dtype, [device, *_] = jrnn.LSTMCell(hidden), kernel_type("bfloat16"), jax.local_devices()
    arguments = jax.device_put(
        (cell.init(jax.random.key(0), 8), normal(32 if hidden == 512 else 64, 12, 8))
    )

    def loss(implementation, params, xs):
        _, ys = jrnn.run(cell, params, xs, dtype=dtype, implementation=implementation)
        return jnp.sin(ys.astype(jnp.float32)).sum()

    on_scan, on_kernels = (
        jax.jit(jax.grad(functools.partial(loss, name))) for name in ("scan", "pallas")
    )
    expected = jax.device_get(on_scan(*arguments))
    with target.sharing_gpu():  # as when the program spans several devices
        train = on_kernels.lower(*arguments).compile()
    for _ in range(3):
        jax.block_until_ready(train(*arguments))

    with holding(device, device.core_count // 2, seconds=15) as still_holds:
        until_the_result = jax.block_until_ready(train(*arguments))
        assert still_holds()
    with holding(device, device.core_count - 8, seconds=1):
        for_a_while = jax.block_until_ready(train(*arguments))
    for gradients in (until_the_result, for_a_while):
        assert_close(gradients, expected, tolerance(dtype))
