import pytest

from jrnn._transforms._calls import Call, Forward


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
