"""Quick runs of examples/sequential_digits.py, fuse_flax.py, custom_cell.py and many_seeds.py."""

import functools
import re

import jax
import numpy as np
import pytest

import jrnn
from examples import custom_cell, fuse_flax, many_seeds, sequential_digits
from tests.promotion import default_promotion


def accuracies(example, capsys, *arguments):
    with default_promotion():
        example.main(list(arguments))
    return map(float, re.findall(r"accuracy .*: (.*)%", capsys.readouterr().out))


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "lmu"])
def test_digits_are_learned(cell, capsys):
    before, after = accuracies(sequential_digits, capsys, "--cell", cell, "--epochs", "2")
    assert before < 30
    assert after > 60


def test_the_flax_model_learns_the_same_when_fused_and_takes_the_kernel(capsys):
    with jrnn.assume_gpu("H100"):  # for `explain`, since the simulator is too slow to train
        fuse_flax.main(["--epochs", "2", "--units", "8"])
    decision, *runs = capsys.readouterr().out.splitlines()
    plain, fused = ([float(x) for x in re.findall(r"(\S+) in the", run)] for run in runs)
    assert ": pallas (" in decision
    assert fused[1] < fused[0]
    assert fused == pytest.approx(plain, abs=2e-3)


def test_the_custom_cell_learns_and_needs_its_resets(capsys):
    with_resets, without = accuracies(custom_cell, capsys, "--steps", "40")
    assert with_resets > 80
    assert without < 60


@pytest.mark.usefixtures("kernels")
def test_the_custom_cell_takes_the_kernel():
    params, _ = jax.eval_shape(custom_cell.initial_model)
    digits, resets, _ = custom_cell.make_batch(np.random.default_rng(0))
    [decision] = jrnn.explain(custom_cell.predict, params, digits, resets)
    assert decision.implementation == "pallas"


@pytest.mark.usefixtures("kernels")
def test_the_agents_learn_on_the_kernel():
    train = functools.partial(many_seeds.train, forgets=False, length=2, updates=1)
    [decision] = jrnn.explain(jax.vmap(train), np.zeros((3, 2), np.uint32))
    assert decision.implementation == "pallas"


@pytest.mark.slow
def test_only_an_agent_with_memory_learns_the_maze(capsys, tmp_path):
    plot, options = tmp_path / "curves.png", ["--seeds", "3", "--updates", "60", "--length", "2"]
    with_memory, without = accuracies(many_seeds, capsys, *options, "--plot", str(plot))
    assert with_memory > 90
    assert 40 < without < 60
    assert plot.read_bytes().startswith(b"\x89PNG")
