"""Settings for the tests that import other frameworks."""

import os

os.environ["KERAS_BACKEND"] = "jax"
