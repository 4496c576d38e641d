"""Cells from papers against a float64 loop: states, outputs and every gradient."""

import functools

import jax
import pytest

import jrnn
from tests.cells.papers import PAPERS, random_arguments
from tests.promotion import default_promotion
from tests.recurrence.python_loop import truth, with_gradients
from tests.support import assert_close

QUICK = {"low-rank"}
OPTIONS = [{}, {"reverse": True}, {"checkpoint_every": 2, "reverse": True}]
CASES = [
    pytest.param(name, OPTIONS[index % 3], marks=() if name in QUICK else pytest.mark.slow, id=name)
    for index, name in enumerate(PAPERS)
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_cell_from_a_paper_on_scan(name, options):
    cell = PAPERS[name](6)
    arguments = random_arguments(cell, 3, 5, 4)
    run = functools.partial(jrnn.run, cell, implementation="scan", **options)
    with default_promotion():
        result = jax.jit(functools.partial(with_gradients, run))(arguments)
        assert_close(result, truth(cell, arguments, reverse="reverse" in options))
    assert all(gradient.any() for gradient in result[1].values())
