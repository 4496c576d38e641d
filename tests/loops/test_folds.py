"""How the blocks of a group share a fold."""

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.recurrence.planner import use_planner
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.schedules import ClusterSchedule, CounterSchedule, PacketSchedule
from pallas_kernels.target import current_target
from tests.loops.helpers import check
from tests.recurrence.helpers import normal

T, B, POSITIONS, UNITS = 4, 7, 21, 102


def attending(scan, source, xs):
    def step(h, x):
        weights = jax.nn.softmax(jnp.einsum("bh,bsh->bs", h, source))
        return (jnp.tanh(jnp.einsum("bs,bsh->bh", weights, source) + x),) * 2

    return scan(step, xs[0], xs)


def nearest(scan, source, xs):
    def step(h, x):
        distances = jnp.max(h[:, None] - source, axis=-1)
        return jnp.tanh(h * distances.mean(-1, keepdims=True) + x), distances

    return scan(step, xs[0], xs)


@pytest.mark.parametrize(
    ("program", "kind", "dtype"),
    [
        (attending, PacketSchedule, "f4"),
        pytest.param(attending, ClusterSchedule, "f4", marks=pytest.mark.slow),
        pytest.param(attending, CounterSchedule, "f8", marks=pytest.mark.slow),
        pytest.param(nearest, CounterSchedule, "f4", marks=pytest.mark.slow),
        pytest.param(nearest, ClusterSchedule, "f8", marks=pytest.mark.slow),
    ],
)
def test_all_blocks_share_the_terms_of_a_narrow_fold(program, kind, dtype, kernels):
    if kind is ClusterSchedule and current_target().max_cluster == 1:
        pytest.skip("this GPU has no clusters")
    scattered = []

    def planner(problem):
        config = Config(problem, blocks=4, rows=4)
        scattered.extend(each.fold.width for each in config.folds if each.scatters)
        return kind(config)

    arrays = normal(B, POSITIONS, UNITS) / 4, normal(T, B, UNITS)
    with jax.enable_x64(dtype == "f8"), use_planner(planner):
        check(program, *(x.astype(dtype) for x in arrays))
    assert set(scattered) == {POSITIONS}
