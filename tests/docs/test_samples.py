"""Runs the code in the README, the docs and the docstrings."""

import jax
import pytest

from tests.docs.samples import Docstring, Page, run, samples


@samples(with_peers=False)
def test_sample(sample, tmp_path):
    if jax.default_backend() != "cpu":
        pytest.skip("the samples state what a CPU gives")
    run(sample, tmp_path)


@pytest.mark.parametrize("sample", [Page("page", "assert 1 == 2"), Docstring("text", ">>> 1\n2")])
def test_a_wrong_sample_fails(sample, tmp_path):
    with pytest.raises(AssertionError):
        run(sample, tmp_path)
