"""The exceptions and the warning that jrnn raises."""


class ShapeError(ValueError):
    """An array's shape doesn't fit the call. Raised while tracing, before anything compiles.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.GRUCell(4)
        >>> params = cell.init(jax.random.key(0), 3)
        >>> try:
        ...     jrnn.run(cell, params, jnp.ones((2, 5, 3)), lengths=[[5], [4]])
        ... except jrnn.ShapeError as error:
        ...     print(error)
        lengths has shape (2, 1), but xs has batch shape (2,). Pass lengths[:, 0].
    """


class UnsupportedError(ValueError):
    """`implementation="pallas"` was asked for where no kernel applies. The message says why.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.ElmanCell(4, activation=jnp.sort)  # no kernel sorts
        >>> params = cell.init(jax.random.key(0), 3)
        >>> try:
        ...     jrnn.run(cell, params, jnp.ones((2, 5, 3)), implementation="pallas")
        ... except jrnn.UnsupportedError:
        ...     print("no kernel")
        no kernel
    """


class FallbackWarning(UserWarning):
    """A call that normally gets a kernel on this GPU runs on scan. The message says why.

    Pass `implementation="scan"` to accept the slower path, or make the warning an error.

    Examples:
        >>> import warnings, jrnn
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", jrnn.FallbackWarning)
    """
