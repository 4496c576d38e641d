"""PyTorch's state dicts: kernels are transposed, biases come in pairs, gates are in our order."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrnn import _checks
from jrnn._errors import ShapeError
from jrnn.cells import ElmanCell, GatedCell, GRUCell, LSTMCell
from jrnn.cells._gated import Weights
from jrnn.cells._layer import Layer, Params, checked_layer, checked_params
from jrnn.interop._weights import cell_params, check_keys, listed, read, read_shaped
from jrnn.recurrence import Bidirectional, Stack

_KEY = re.compile(
    r"(?P<prefix>.*)(?P<name>(weight|bias)_(ih|hh|hr))(_l(?P<layer>\d{1,4})(?P<reverse>_reverse)?)?"
)
# A weight's name with more after it, as weight dropout, pruning and normalisation write it.
_DERIVED_KEY = re.compile(r"(?P<prefix>.*)(weight|bias)_(ih|hh|hr)\w+")
# What DataParallel, DistributedDataParallel and torch.compile add to a module's path.
_WRAPPERS = ("module", "_orig_mod")
_NONLINEARITIES: dict[str, Any] = {"tanh": jnp.tanh, "relu": jax.nn.relu}


def from_torch(
    state_dict: Mapping[str, Any], *, prefix: str = "", nonlinearity: str | None = None
) -> tuple[Stack, Params]:
    """Converts the state dict of a PyTorch `LSTM`, `GRU` or `RNN`, or of one of their cells.

    Layers, directions, projections and biases are read from the keys and the shapes. A state dict
    doesn't record `batch_first` or `dropout`. 16-bit and quantised weights become float32. Under
    weight dropout, as in fastai's AWD-LSTM, `weight_hh_l0_raw` is read in place of `weight_hh_l0`.

    Args:
        state_dict: Names to tensors or NumPy arrays, such as `weight_ih_l0 [G·H, D]`.
        prefix: The module's path inside a larger model, such as `"encoder.rnn."`. The `module.`
            and `_orig_mod.` that PyTorch's wrappers add may be left out.
        nonlinearity: `"tanh"` or `"relu"`. `RNN` and `RNNCell` need it, and the others take none.

    Returns:
        A `Stack` and its parameters.

    Raises:
        ValueError: If a key is missing, surplus or of the wrong shape.

    Examples:
        >>> import numpy as np, jrnn
        >>> state_dict = {"weight_ih_l0": np.ones((32, 3)), "weight_hh_l0": np.ones((32, 8))}
        >>> layer, params = jrnn.interop.from_torch(state_dict)
        >>> layer.layers, params[0]["input_kernel"].shape
        ((LSTMCell(hidden_size=8, use_bias=False),), (3, 32))
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be a mapping, but is {_checks.describe(state_dict)}. "
            "Pass module.state_dict()."
        )
    _checks.option("nonlinearity", nonlinearity, (None, *_NONLINEARITIES))
    prefix = _find_module(state_dict, prefix)
    tensors = _module_tensors(state_dict, prefix)
    layout = _key_layout(tensors, prefix)
    arrays = {key: _to_numpy(key, value) for key, value in tensors.items()}

    first = layout[0][0]
    cell = _infer_cell(arrays, first, nonlinearity)
    layer = Bidirectional(cell) if len(layout[0]) == 2 else cell
    input_size = read(first["weight_ih"], arrays[first["weight_ih"]], rank=2).shape[1]
    params = []
    for directions in layout:
        both = tuple(_read_cell(cell, input_size, arrays, keys) for keys in directions)
        params.append(both if len(both) == 2 else both[0])
        input_size = layer.output_size
    return Stack([layer] * len(layout)), tuple(params)


def _find_module(state_dict: Mapping[str, Any], prefix: str) -> str:
    """The prefix as the keys spell it."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, but is {_checks.describe(prefix)}.")

    found = _module_prefixes(state_dict)
    if any("_all_weight_values" in str(key) for key in state_dict) and not found:
        raise ValueError(
            "state_dict holds the packed weights of a quantised module. "
            "Pass module.get_weight() | module.get_bias() in its place."
        )
    if not found:
        raise ValueError(
            "state_dict has no key like 'weight_ih_l0' or 'weight_ih'. Its keys are "
            f"{listed(state_dict) or 'none'}. If it is a whole checkpoint, pass the model's part."
        )
    matches = [each for each in found if each in (prefix, f"{prefix}.")]
    matches = matches or [each for each in found if _path(each) == _path(prefix)]
    if len(matches) != 1:
        raise ValueError(
            f"prefix={prefix!r} doesn't pick one recurrent module of state_dict. "
            f"Pass one of {listed(found)} as prefix."
        )
    return matches[0]


def _module_prefixes(state_dict: Mapping[str, Any]) -> list[str]:
    return sorted({match["prefix"] for key in state_dict if (match := _KEY.fullmatch(str(key)))})


def _path(prefix: str) -> list[str]:
    return [part for part in prefix.split(".") if part and part not in _WRAPPERS]


def _module_tensors(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The module's entries, and those that a wrapper around it keeps of its weights.

    Weight dropout trains `NAME_raw`, and leaves in `NAME` a copy with entries dropped, or nothing.
    Any other such entry stays under its own key, and so is refused as surplus.
    """
    tensors = {key: value for key, value in state_dict.items() if str(key).startswith(prefix)}
    other_modules = set(_module_prefixes(state_dict)) - {prefix}
    for key, value in state_dict.items():
        match = _DERIVED_KEY.fullmatch(str(key))
        if not match or match["prefix"] in other_modules or not prefix.startswith(match["prefix"]):
            continue
        if key.endswith("_raw") and _path(match["prefix"]) == _path(prefix):
            tensors.pop(key, None)
            key = prefix + key.removeprefix(match["prefix"]).removesuffix("_raw")
        elif _KEY.fullmatch(key):
            continue
        tensors[key] = value
    return tensors


def _key_layout(keys: Mapping[str, Any], prefix: str) -> list[list[dict[str, str]]]:
    """For each layer and direction, the full key of each of PyTorch's names."""
    matches = [
        match for key in keys if (match := _KEY.fullmatch(str(key))) and match["prefix"] == prefix
    ]
    seen = {match["name"] for match in matches}
    names = ["weight_ih", "weight_hh"]
    names += ["bias_ih", "bias_hh"] if seen & {"bias_ih", "bias_hh"} else []
    names += ["weight_hr"] if "weight_hr" in seen else []
    last = max((int(match["layer"]) for match in matches if match["layer"]), default=None)
    layers = [""] if last is None else [f"_l{index}" for index in range(last + 1)]
    directions = ["", "_reverse"] if any(match["reverse"] for match in matches) else [""]
    layout = [
        [{name: prefix + name + layer + direction for name in names} for direction in directions]
        for layer in layers
    ]
    fix = (
        "Pass one whole recurrent module. If it is pruned or reparametrised, first store each "
        "weight that it computes under the plain name, as torch.nn.utils.prune.remove does."
    )
    check_keys("state_dict", keys, jax.tree.leaves(layout), fix)
    return layout


def _to_numpy(key: str, value: Any) -> Any:
    torch = sys.modules.get("torch")  # a tensor can exist only if its maker is imported
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.is_quantized:
        value = value.dequantize()
    if not value.is_floating_point() or value.is_meta:
        raise ValueError(
            f"{key} must hold floating-point values, but is {value.dtype} on {value.device}. "
            "Load or dequantise the weights first."
        )
    return (value if value.dtype == torch.float64 else value.float()).numpy(force=True)


def _infer_cell(
    arrays: Mapping[str, Any], keys: Mapping[str, str], nonlinearity: str | None
) -> GatedCell:
    key, use_bias = keys["weight_hh"], "bias_ih" in keys
    rows, columns = read(key, arrays[key], rank=2).shape
    cell: GatedCell
    if "weight_hr" in keys:
        projection, units = read(keys["weight_hr"], arrays[keys["weight_hr"]], rank=2).shape
        cell = LSTMCell(units, use_bias=use_bias, projection_size=projection)
    elif rows == 4 * columns:
        cell = LSTMCell(columns, use_bias=use_bias)
    elif rows == 3 * columns:
        cell = GRUCell(columns, use_bias=use_bias)
    elif rows != columns:
        raise ShapeError(
            f"{key} has shape {(rows, columns)}, but must be [G·H, H] with 1, 3 or 4 gates. "
            "An LSTM with proj_size also needs its weight_hr."
        )
    elif nonlinearity is None:
        raise ValueError(
            "These are the weights of a torch.nn.RNN or RNNCell, whose state dict doesn't record "
            "its nonlinearity. Pass nonlinearity='tanh' (PyTorch's default) or 'relu'."
        )
    else:
        return ElmanCell(columns, use_bias=use_bias, activation=_NONLINEARITIES[nonlinearity])
    if nonlinearity is not None:
        raise ValueError(
            f"nonlinearity={nonlinearity!r} is for torch.nn.RNN, but these are the weights of "
            f"{cell}. Leave it out."
        )
    return cell


def _read_cell(
    cell: GatedCell, input_size: int, arrays: Mapping[str, Any], keys: Mapping[str, str]
) -> Weights:
    width = cell.num_gates * cell.hidden_size
    shapes = {
        "weight_ih": (width, input_size),
        "weight_hh": (width, cell.output_size),
        "weight_hr": (cell.output_size, cell.hidden_size),
        "bias_ih": (width,),
        "bias_hh": (width,),
    }
    because = f"belongs to {cell} on inputs of size {input_size}"
    own = {
        name: read_shaped(key, arrays[key], shapes[name], because).T for name, key in keys.items()
    }
    others: dict[str, Any] = {"projection_kernel": own["weight_hr"]} if "weight_hr" in own else {}
    biases = own.get("bias_ih"), own.get("bias_hh")
    return cell_params(cell, own["weight_ih"], own["weight_hh"], *biases, **others)


def to_torch(layer: Layer, params: Params) -> dict[str, Any]:
    """Converts a layer's parameters to what PyTorch's `load_state_dict` takes.

    A `Stack` or a `Bidirectional` gives the keys of `torch.nn.LSTM`, `GRU` or `RNN`. A bare cell
    gives those of `LSTMCell`, `GRUCell` or `RNNCell`, unless it has a projection, which only `LSTM`
    can load. `forget_bias` is added to the bias. 16-bit weights become float32.

    Args:
        layer: A cell, a `Bidirectional` of one cell, or a `Stack` of equal layers of those kinds.
        params: What `layer.init` returns.

    Returns:
        Names to tensors on the CPU, such as `weight_ih_l0 [G·H, D]`.

    Raises:
        ValueError: If the layer has an option that PyTorch lacks.

    Examples:
        >>> import jax, jrnn, torch
        >>> layer = jrnn.Stack([jrnn.GRUCell(8)] * 2)
        >>> state_dict = jrnn.interop.to_torch(layer, layer.init(jax.random.key(0), 3))
        >>> torch.nn.GRU(3, 8, num_layers=2).load_state_dict(state_dict)
        <All keys matched successfully>
    """
    arrays = _state_dict(checked_layer("layer", layer), params)
    import torch

    return {key: torch.from_numpy(np.array(value, order="C")) for key, value in arrays.items()}


def _state_dict(layer: Layer, params: Params) -> dict[str, np.ndarray]:
    layers = layer.layers if isinstance(layer, Stack) else [layer]
    cells = [_torch_cells(each) for each in layers]
    forms = [[_torch_form(cell) for cell in directions] for directions in cells]
    if any(directions != [forms[0][0]] * len(forms[0]) for directions in forms):
        raise ValueError(
            "PyTorch needs the same cell in all layers and directions, but layer is "
            f"{layer}. Convert the parts one by one."
        )
    params = checked_params(layer, params, _input_size(params))
    state_dict: dict[str, np.ndarray] = {}
    for index, own in enumerate(params if isinstance(layer, Stack) else [params]):
        directions = own if isinstance(own, tuple) else [own]
        for cell, weights, direction in zip(
            cells[index], directions, ("", "_reverse"), strict=False
        ):
            is_bare = cell is layer and "projection_kernel" not in weights
            suffix = "" if is_bare else f"_l{index}{direction}"
            state_dict |= {
                name + suffix: value for name, value in _write_cell(cell, weights).items()
            }
    return state_dict


def _input_size(params: Params) -> int:
    """The first cell's input size. Any size will do for a tree that is about to be refused."""
    while isinstance(params, tuple | list) and params:
        params = params[0]
    kernel = params.get("input_kernel") if isinstance(params, Mapping) else None
    return (getattr(kernel, "shape", None) or (1,))[0]


def _torch_cells(layer: Layer) -> tuple[Any, ...]:
    if not isinstance(layer, Bidirectional):
        return (layer,)
    if layer.merge != "concat":
        raise ValueError(f"PyTorch concatenates the directions, but merge={layer.merge!r}.")
    return layer._directions


def _torch_form(cell: Any) -> tuple[Any, ...]:
    """What PyTorch's constructor would be told about this cell. Refuses what it can't be told."""
    if type(cell) not in (LSTMCell, GRUCell, ElmanCell):
        raise ValueError(f"PyTorch has no module for {cell} in this place.")
    defaults = {
        "peephole": False,
        "cell_clip": None,
        "layer_norm": False,
        "reset_after": True,
        "state_activation": jnp.tanh,
        "gate_activation": jax.nn.sigmoid,
    }
    if not cell.use_bias:
        defaults["forget_bias"] = False
    for option, default in defaults.items():
        if (value := getattr(cell, option, default)) != default:
            shown = getattr(value, "__name__", value)
            raise ValueError(f"PyTorch has no equivalent of {option}={shown} in {cell}.")
    activation = getattr(cell, "activation", jnp.tanh)
    if activation not in _NONLINEARITIES.values():
        raise ValueError(
            f"PyTorch's activation is jnp.tanh or jax.nn.relu, but the cell is {cell}."
        )
    return type(cell), cell.hidden_size, cell.output_size, cell.use_bias, activation


def _write_cell(cell: GatedCell, weights: Weights) -> dict[str, Any]:
    own = {name: read(name, value, rank=value.ndim) for name, value in weights.items()}
    arrays = {"weight_ih": own["input_kernel"].T, "weight_hh": own["recurrent_kernel"].T}
    if cell.use_bias:
        second = np.zeros_like(own["bias"]).reshape(cell.num_gates, cell.hidden_size)
        if isinstance(cell, LSTMCell):
            second[1] = cell.forget_bias
        elif isinstance(cell, GRUCell):
            second[2] = own["candidate_bias"]
        arrays |= {"bias_ih": own["bias"], "bias_hh": second.ravel()}
    if "projection_kernel" in own:
        arrays["weight_hr"] = own["projection_kernel"].T
    return arrays
