"""Finds the code in the README, the docs and the docstrings, and runs it as a reader would."""

import ast
import contextlib
import dataclasses
import doctest
import re
import textwrap
from pathlib import Path

import jax
import pytest

from tests.promotion import default_promotion

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SOURCES = sorted([*ROOT.glob("jrnn/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")])

_BLOCK = re.compile(r"^( *)```(?:python|py)\b.*\n((?s:.*?))^\1```$", re.MULTILINE)
_PEER_IMPORT = re.compile(r"\b(import|from) [\w, .]*\b(torch|equinox|keras|onnx|onnxruntime)\b")


@dataclasses.dataclass(frozen=True)
class Page:
    """The Python blocks of one page. They share their variables, top to bottom."""

    name: str
    code: str

    def run(self):
        exec(compile(self.code, self.name, "exec", dont_inherit=True), {"__name__": "__main__"})


@dataclasses.dataclass(frozen=True)
class Docstring:
    """The examples of one docstring. They import all that they use."""

    name: str
    code: str

    def run(self):
        names = {"__name__": "__main__"}
        test = doctest.DocTestParser().get_doctest(self.code, names, self.name, None, None)
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        report = []
        results = doctest.DocTestRunner(verbose=False, optionflags=flags).run(
            test, out=report.append
        )
        assert results.attempted
        assert not results.failed, "".join(report)


def pages():
    for path in PAGES:
        text, code = path.read_text(encoding="utf-8"), ""
        for block in _BLOCK.finditer(text):
            if "--8<--" not in block[2]:  # a file included from examples/, which has its own test
                blank_lines = text.count("\n", 0, block.start(2)) - code.count("\n")
                code += "\n" * blank_lines + textwrap.dedent(block[2])  # keeps the line numbers
        if code:
            yield Page(str(path.relative_to(ROOT)), code)


def docstrings():
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            if is_documented and ">>>" in (text := ast.get_docstring(node) or ""):
                yield Docstring(f"{path.relative_to(ROOT)}:{getattr(node, 'name', '')}", text)


def samples(*, with_peers):
    """A mark that gives a test each sample that does, or doesn't, import another framework."""
    chosen = [
        sample
        for sample in (*pages(), *docstrings())
        if bool(_PEER_IMPORT.search(sample.code)) == with_peers
    ]
    assert chosen

    def case(sample):
        is_slow = not with_peers and sample.name != "README.md"
        return pytest.param(sample, id=sample.name, marks=[pytest.mark.slow] if is_slow else [])

    return pytest.mark.parametrize("sample", list(map(case, chosen)))


@contextlib.contextmanager
def optimizations():
    """Without them, XLA can round two copies of one sum differently."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def run(sample, folder):
    with contextlib.chdir(folder), default_promotion(), optimizations():
        sample.run()
