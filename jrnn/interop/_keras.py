"""Keras 3's layers. Kernels are laid out like ours, but the GRU's gates are z, r, n."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jrnn.cells import ElmanCell, GatedCell, GRUCell, LSTMCell
from jrnn.cells._gated import Weights
from jrnn.cells._layer import Layer, Params
from jrnn.interop._subclasses import known_type
from jrnn.interop._weights import cell_params, read
from jrnn.recurrence import Bidirectional, Stack

_MERGES = {"concat": "concat", "sum": "sum", "ave": "mean", "mul": "mul"}
# Methods that a subclass may override without changing what the layer computes from its weights.
_HARMLESS = ("build", "build_from_config", "compute_output_shape", "get_build_config", "get_config")

# By their names in keras.activations. Those functions themselves work only on Keras's backend.
_ACTIVATIONS: dict[str, Any] = {
    "celu": jax.nn.celu,
    "elu": jax.nn.elu,
    "exponential": jnp.exp,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_silu": jax.nn.hard_silu,
    "hard_tanh": jax.nn.hard_tanh,
    "leaky_relu": functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
    "linear": jax.nn.identity,
    "log_sigmoid": jax.nn.log_sigmoid,
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "sparse_plus": jax.nn.sparse_plus,
    "sparse_sigmoid": jax.nn.sparse_sigmoid,
    "squareplus": jax.nn.squareplus,
    "tanh": jnp.tanh,
}


def from_keras(layer: Any) -> tuple[Layer, Params]:
    """Converts a built Keras 3 `LSTM`, `GRU`, `SimpleRNN` or `Bidirectional`, on any backend.

    Their cells work too, bare, stacked or inside an `RNN`. `return_sequences`, `return_state` and
    `stateful` describe a call: `jrnn.run` always returns the state and all the outputs,
    `[B, T, H]`, and takes a state to go on from.

    Args:
        layer: The Keras layer.

    Returns:
        A cell, a `Bidirectional` or (for `StackedRNNCells`) a `Stack`, and its parameters.

    Raises:
        ValueError: For `go_backwards`, input `dropout`, `merge_mode=None`, an activation that
            isn't one of Keras's elementwise functions, and subclasses that override the arithmetic.

    Examples:
        >>> import jrnn, keras
        >>> gru = keras.layers.GRU(8)
        >>> gru.build((None, None, 3))
        >>> cell, params = jrnn.interop.from_keras(gru)
        >>> cell, params["input_kernel"].shape
        (GRUCell(hidden_size=8), (3, 24))
    """
    import keras

    if not isinstance(layer, keras.Layer):
        raise TypeError(
            f"layer must be a Keras 3 layer, but is a {type(layer).__module__}."
            f"{type(layer).__name__}. Pass model.get_layer(name)."
        )
    if not known_type(layer, [keras.layers.Bidirectional], _HARMLESS):
        return _convert(layer)
    if layer.merge_mode not in _MERGES:
        raise ValueError(
            f"merge_mode={layer.merge_mode!r} returns two arrays, but jrnn returns one. "
            "Set layer.merge_mode = 'concat', and split the outputs."
        )
    forward, forward_params = _convert(layer.forward_layer)
    backward, backward_params = _convert(layer.backward_layer, backwards=True)
    both = Bidirectional(
        forward, merge=_MERGES[layer.merge_mode], backward=None if backward == forward else backward
    )
    return both, (forward_params, backward_params)


def _convert(layer: Any, *, backwards: bool = False) -> tuple[Layer, Params]:
    from keras import layers

    if known_type(layer, [layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN], _HARMLESS):
        if layer.go_backwards != backwards:
            raise ValueError(
                f"{layer.name} has go_backwards={layer.go_backwards}, and so returns its outputs "
                "in an order that no jrnn layer does. Set go_backwards = False on it, convert, "
                "call jrnn.run with reverse=True, and flip the outputs in time."
            )
        return _convert(layer.cell)
    if known_type(layer, [layers.StackedRNNCells], _HARMLESS):
        cells, params = zip(*map(_convert, layer.cells), strict=True)
        return Stack(cells), params
    if known_type(layer, [layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell], _HARMLESS):
        return _convert_cell(layer)
    raise ValueError(
        f"{type(layer).__name__} is not one of Keras's own recurrent layers, so its equations are "
        "unknown. Pass an LSTM, GRU, SimpleRNN or Bidirectional, such as model.get_layer(name)."
    )


def _convert_cell(source: Any) -> tuple[GatedCell, Weights]:
    import keras

    if not source.built:
        raise ValueError("layer is not built, so it has no weights. Call it on an input first.")
    if source.dropout:
        raise ValueError(
            f"dropout={source.dropout} acts on the inputs, and jrnn's cells have no such option. "
            "It changes nothing at inference: set cell.dropout = 0.0 on each direction of the "
            "layer, convert, and drop inputs yourself when training."
        )

    def weight(name: str) -> Any:
        variable = getattr(source, name)
        return read(name, keras.ops.convert_to_numpy(variable), rank=variable.ndim)

    options = {"use_bias": bool(source.use_bias), "recurrent_dropout": source.recurrent_dropout}
    biases, order = [weight("bias")] if source.use_bias else [], None
    cell: GatedCell
    if isinstance(source, keras.layers.SimpleRNNCell):
        cell = ElmanCell(source.units, activation=_activation(source, "activation"), **options)
    else:
        options["state_activation"] = _activation(source, "activation")
        options["gate_activation"] = _activation(source, "recurrent_activation")
        if isinstance(source, keras.layers.LSTMCell):
            cell = LSTMCell(source.units, **options)
        else:
            cell, order = GRUCell(source.units, reset_after=source.reset_after, **options), "zrn"
            if biases and source.reset_after:  # one row for the input side, one for the recurrent
                biases = list(biases[0])
    kernels = weight("kernel"), weight("recurrent_kernel")
    return cell, cell_params(cell, *kernels, *biases, order=order)


def _activation(cell: Any, option: str) -> Any:
    import keras

    function = getattr(cell, option)
    for name, ours in _ACTIVATIONS.items():
        if function is getattr(keras.activations, name, None):
            return ours
    field = "gate_activation" if option == "recurrent_activation" else "state_activation"
    raise ValueError(
        f"{option} is {getattr(function, '__name__', function)}, which has no known twin in JAX. "
        f"Set layer.cell.{option} = keras.activations.tanh, convert, and put your own function in "
        "with dataclasses.replace(cell, "
        f"{option if isinstance(cell, keras.layers.SimpleRNNCell) else field}=...)."
    )
