"""Imports point one way, and the public names are those of the API reference."""

import ast
import importlib
import re
import subprocess
import sys

import pytest

from tests.docs.samples import ROOT, SOURCES

# Each part may import only from the rows above its own, and from itself.
ORDER = [
    ["pallas_kernels"],
    ["jrnn._errors", "jrnn._hashing", "jrnn._pytrees"],
    ["jrnn._checks", "jrnn._platform", "jrnn._varying"],
    ["jrnn._dispatch", "jrnn._logits", "jrnn.cells"],
    ["jrnn._transforms"],
    ["jrnn.recurrence", "jrnn.ctc", "jrnn.scorers"],
    ["jrnn.decoding", "jrnn.loops"],
    ["jrnn.transducer"],
    ["jrnn._modules", "jrnn.interop"],
    ["jrnn"],
    ["jrnn.nnx", "jrnn.linen", "jrnn._self_check"],
    ["jrnn.__main__"],
]
ROW = {part: row for row, parts in enumerate(ORDER) for part in parts}
OPTIONAL = ["equinox", "keras", "onnx", "torch"]
# The only parts that may import each of these.
IMPORTERS = {"flax": set(ROW) - {"pallas_kernels"}} | {name: {"jrnn.interop"} for name in OPTIONAL}
PUBLIC_MODULES = ["jrnn", "jrnn.interop", "jrnn.linen", "jrnn.nnx", "jrnn.scorers"]


def part_of(name):
    """The entry of ORDER that a dotted name is in, or else its top-level package."""
    words = name.split(".")
    return ".".join(words[:2]) if ".".join(words[:2]) in ROW else words[0]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    faults = []
    for path in SOURCES:
        own = part_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        if own == "jrnn" and path != ROOT / "jrnn/__init__.py":
            faults.append(f"{path} has no place in ORDER")
        for name in imports(path):
            other = part_of(name)
            is_backwards = other != own and ROW.get(other, -1) >= ROW[own]
            if is_backwards or own not in IMPORTERS.get(other, {own}) or "._src" in name:
                faults.append(f"{path.relative_to(ROOT)} imports {name}")
    assert not faults


def test_importing_jrnn_loads_nothing_optional_or_slow():
    heavy = [*OPTIONAL, "flax.nnx", "jax.experimental.pallas"]
    script = f"""
import sys, jrnn
jrnn.interop.from_flax
assert not (loaded := [name for name in {heavy} if name in sys.modules]), loaded
jrnn.nnx.LSTM, jrnn.linen.LSTM
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def public_objects():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def test_the_api_reference_lists_exactly_the_public_names():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(name for name, _ in public_objects())


def test_every_public_name_has_a_docstring_with_an_example():
    section = re.compile(r"Examples:.*>>>", re.S)  # the site shows no other heading as code
    assert [
        name for name, value in public_objects() if not section.search(value.__doc__ or "")
    ] == []


def test_only_the_flax_modules_have_public_file_names():
    public = [path.name for path in ROOT.glob("jrnn/**/*.py") if not path.name.startswith("_")]
    assert sorted(public) == ["linen.py", "nnx.py"]


@pytest.mark.parametrize("page", ["README.md", "mkdocs.yml"])
def test_every_page_is_listed(page):
    text = (ROOT / page).read_text("utf-8")
    assert [path.name for path in ROOT.glob("docs/*.md") if path.name not in text] == []


def test_every_example_is_in_the_docs():
    text = (ROOT / "docs/examples.md").read_text("utf-8")
    included = re.findall(r'--8<-- "examples/(.*)"', text)
    assert sorted(included) == sorted(path.name for path in ROOT.glob("examples/*.py"))


def test_the_map_in_contributing_matches_the_tree():
    section = (ROOT / "CONTRIBUTING.md").read_text("utf-8").split("## The map")[1].split("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    mapped = {ROOT / name for name in re.findall(r"`(.*?)`", first_column)}
    assert [path for path in mapped if not path.exists()] == []
    parts = {ROOT.joinpath(*path.relative_to(ROOT).parts[:2]) for path in SOURCES}
    assert [path for path in parts - mapped if path.name != "__init__.py"] == []
