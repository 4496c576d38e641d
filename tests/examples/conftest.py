"""The examples run as users run them."""

import pytest

from tests.promotion import default_promotion


@pytest.fixture(autouse=True)
def users_promotion():
    """Optax's optimizers and Flax's layers don't work under strict promotion."""
    with default_promotion():
        yield
