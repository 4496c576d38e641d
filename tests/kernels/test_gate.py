"""`make gate`: random layers and random steps on every schedule, against a plain `lax.scan`."""

import itertools

import pytest

import jrnn
from jrnn._self_check._cases import (
    UNITS,
    UNROLLED,
    draw,
    draw_general,
    draw_in_float64,
    draw_many_rows,
)
from jrnn._self_check._gate import compare
from jrnn._self_check._random_steps import RandomCell
from pallas_kernels import current_target
from pallas_kernels.recurrence.schedules import SCHEDULES
from pallas_kernels.target import Feature
from tests.promotion import default_promotion

SEEDS = range(182)


def drawn(draw, seeds, *, quick, slow):
    """Those of the `quick` and the `slow` seeds run on the simulator too."""
    for seed in seeds:
        marks = () if seed in quick else pytest.mark.slow if seed in slow else pytest.mark.gpu
        yield pytest.param(draw(seed), marks=marks, id=f"{draw.__name__}-{seed}")


@pytest.mark.parametrize(
    "case",
    [
        *drawn(draw, SEEDS, quick=(0, 1), slow=range(11)),
        *drawn(draw_general, range(56), quick=(0, 3), slow=(4, 6, 8, 10, 15, 55)),
        *drawn(draw_many_rows, range(39), quick=(), slow=range(1, 6)),
        *drawn(draw_in_float64, range(42), quick=(), slow=range(1, 8)),
        *(
            pytest.param(case, marks=pytest.mark.gpu, id=f"unrolled-{index}")
            for index, case in enumerate(UNROLLED)
        ),
    ],
)
def test_a_case_equals_a_plain_scan(kernels, case, record_property):
    with default_promotion():
        comparison = compare(case)
    record_property(
        "share of the tolerance", max(comparison.errors.values()) / comparison.tolerance
    )
    assert not comparison.mismatches, case
    assert case.schedule != "chunk" or "chunk" in comparison.schedules or case.checkpoint_every
    # Some schedules have no tiling for some steps, for exact products, or on some GPUs.
    needs = Feature.WARPGROUP_MMA if case.schedule == "warpgroup" else Feature.CLUSTERS
    if type(case.cell) in (jrnn.ElmanCell, jrnn.GRUCell) and current_target().has(needs):
        assert case.schedule in comparison.schedules or case.products in ("exact", "float64"), case


def test_the_seeds_cover_each_schedule_with_each_type_and_length():
    cases = list(map(draw, SEEDS))
    assert {*UNITS, draw_general(3).schedule, draw_many_rows(0).schedule} == {
        kind.name for kind in SCHEDULES
    }

    def with_each_schedule(describe, expected):
        found = {(case.schedule, describe(case)) for case in cases}
        assert found >= set(itertools.product(UNITS, expected))

    with_each_schedule(lambda case: case.products, ["float32", "bfloat16", "float16", "exact"])
    with_each_schedule(lambda case: case.steps, [*range(1, 10), 150])
    with_each_schedule(lambda case: case.timeline, [(), ("mask", "resets")])
    with_each_schedule(lambda case: case.infinite, [False, True])
    with_each_schedule(lambda case: isinstance(case.cell, RandomCell), [False, True])
    assert {case.timeline for case in cases} >= {("mask",), ("resets",), ("lengths",)}
