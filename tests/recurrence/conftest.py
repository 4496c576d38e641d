from tests.transforms.conftest import quick_compilation  # noqa: F401
