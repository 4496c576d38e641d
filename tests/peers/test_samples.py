"""Runs the pages, docstrings and examples that import another framework."""

from examples import pretrained
from tests.docs.samples import run, samples


@samples(with_peers=True)
def test_sample(sample, tmp_path):
    run(sample, tmp_path)


def test_the_pretrained_example_matches_onnxruntime(capsys):
    pretrained.main()
    assert "both match onnxruntime" in capsys.readouterr().out
