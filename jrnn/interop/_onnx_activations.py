"""The activation functions that ONNX's recurrent operators can name."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# Each function, and the defaults of its alpha and beta, which are those of the operator so named.
_FUNCTIONS: dict[str, tuple[Callable[..., jax.Array], tuple[float | None, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (None, None)),
    "elu": (jax.nn.elu, (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (jax.nn.leaky_relu, (0.01,)),
    "relu": (jax.nn.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (None, None)),
    "sigmoid": (jax.nn.sigmoid, ()),
    "softplus": (jax.nn.softplus, ()),
    "softsign": (jax.nn.soft_sign, ()),
    "tanh": (jnp.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: jnp.where(x >= alpha, x, 0), (1.0,)),
}


@dataclasses.dataclass(frozen=True)
class Activation:
    """A function with its alpha and beta, after an optional clip. Equal ones share compilations."""

    name: str
    arguments: tuple[float, ...]
    clip: float | None

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.clip is not None:
            x = jnp.clip(x, -self.clip, self.clip)
        return _FUNCTIONS[self.name][0](x, *self.arguments)


def activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[Any]:
    """One function a name. Each takes the next alpha and the next beta only if it uses them."""
    supplies = {"activation_alpha": iter(alphas), "activation_beta": iter(betas)}
    functions: list[Any] = []
    for name in names:
        if name.lower() not in _FUNCTIONS:
            raise ValueError(f"activations holds {name!r}, which ONNX doesn't define.")
        function, defaults = _FUNCTIONS[name.lower()]
        arguments = []
        for (attribute, supply), default in zip(supplies.items(), defaults, strict=False):
            value = next(supply, default)
            if value is None:
                raise ValueError(f"activations holds {name!r}, which needs an {attribute}.")
            arguments.append(value)
        is_plain = not arguments and clip is None
        functions.append(function if is_plain else Activation(name.lower(), tuple(arguments), clip))
    return functions


def is_symmetric(function: Any) -> bool:
    """Whether one of these functions has f(-x) = 1 - f(x)."""
    if isinstance(function, Activation):
        return function.name in ("affine", "hardsigmoid") and function.arguments[1] == 0.5
    return function is jax.nn.sigmoid
