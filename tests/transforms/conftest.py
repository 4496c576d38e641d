import jax
import pytest

from jrnn._transforms._calls import Call, Forward


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    """On a CPU, leaves out LLVM's optimisations: at these sizes they only take time."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, jax.default_backend() == "cpu")
    yield
    jax.config.update(name, before)


@pytest.fixture
def lowered(monkeypatch):
    """The kernels lowered so far: name -> the leading shape that one device was last given."""
    seen, on_kernel = {}, Call.on_kernel

    def watched(call, *operands):
        name = ("forward" if call.save else "value") if isinstance(call, Forward) else "backward"
        seen[name] = call.leading_shape(operands)
        return on_kernel(call, *operands)

    monkeypatch.setattr(Call, "on_kernel", watched)
    return seen
