"""jrnn against PyTorch's recurrent modules: values, final states and every gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jrnn
from jrnn.interop import from_torch, to_torch
from tests.interop.arrays import INPUTS, LENGTHS, STEPS, UNITS, XS, random_params
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")

STACKED = {"num_layers": 2, "bidirectional": True}
MODULES = [
    (nn.LSTM, {}),
    (nn.LSTM, STACKED),
    (nn.LSTM, {"num_layers": 3, "bias": False}),
    (nn.LSTM, {"proj_size": 1}),
    (nn.LSTM, STACKED | {"proj_size": 3}),
    (nn.GRU, {}),
    (nn.GRU, STACKED),
    (nn.GRU, {"bias": False}),
    (nn.RNN, {"nonlinearity": "tanh"}),
    (nn.RNN, STACKED | {"nonlinearity": "relu"}),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stacked(state):
    """A Stack's state as PyTorch has it: h and any c, each [layers * directions, B, H]."""
    cells = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, jrnn.LSTMState))
    if isinstance(cells[0], jrnn.LSTMState):
        return [jnp.stack([cell.h for cell in cells]), jnp.stack([cell.c for cell in cells])]
    return [jnp.stack(cells)]


def tensors(arrays):
    return [torch.tensor(np.asarray(array), requires_grad=True) for array in arrays]


def numpy(tree):
    return jax.tree.map(lambda tensor: tensor.numpy(force=True), tree)


def run_torch(module, xs, state=None, lengths=None):
    """The module's [h, c] and outputs, for batch-major inputs."""
    if state is not None:
        state = tuple(state) if len(state) == 2 else state[0]
    xs = xs.transpose(0, 1)
    if lengths is None:
        ys, state = module(xs, state)
    else:
        ys, state = module(pack_padded_sequence(xs, lengths.tolist(), enforce_sorted=False), state)
        ys, _ = pad_packed_sequence(ys, total_length=STEPS)
    return list(state) if isinstance(state, tuple) else [state], ys.transpose(0, 1)


def bias_gradients(layer_gradients, side):
    """The gradient of PyTorch's bias on one side, from ours, where the two are added."""
    bias = layer_gradients["bias"]
    if side == "hh" and "candidate_bias" in layer_gradients:
        return np.concatenate([bias[:-UNITS], layer_gradients["candidate_bias"]])
    return bias


def as_torch_gradients(gradients):
    """Named as PyTorch names them, by the documented layout and without the code under test."""
    kernels = {"ih": "input_kernel", "hh": "recurrent_kernel", "hr": "projection_kernel"}
    named = {}
    for index, layer in enumerate(gradients):
        directions = layer if isinstance(layer, tuple) else [layer]
        for own, suffix in zip(directions, [f"_l{index}", f"_l{index}_reverse"], strict=False):
            named |= {
                f"weight_{to}{suffix}": own[key].T for to, key in kernels.items() if key in own
            }
            if "bias" in own:
                named |= {
                    f"bias_{side}{suffix}": bias_gradients(own, side) for side in ("ih", "hh")
                }
    return named


def check_values_and_gradients(module, lengths, **options):
    layer, params = from_torch(
        module.state_dict(), nonlinearity=getattr(module, "nonlinearity", None)
    )
    rng = np.random.default_rng(0)

    def random_like(tree):
        return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), tree)

    def ours(params, xs, state):
        state, ys = jrnn.run(layer, params, xs, state, lengths=lengths, **options)
        return stacked(state), ys

    state = random_like(layer.initial_state((len(XS),)))
    results, pullback = jax.vjp(jax.jit(ours), params, XS, state)
    weights = random_like(results)
    d_params, d_xs, d_state = pullback(weights)

    xs, *initial = tensors([XS, *stacked(state)])
    expected = run_torch(module, xs, initial, lengths)
    torch.autograd.backward(jax.tree.leaves(expected), tensors(jax.tree.leaves(weights)))

    assert_close(results, numpy(expected))
    assert_close([d_xs, *stacked(d_state)], numpy([each.grad for each in (xs, *initial)]))
    expected_gradients = {name: value.grad for name, value in module.named_parameters()}
    assert_close(as_torch_gradients(d_params), numpy(expected_gradients))


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["full", "packed"])
@pytest.mark.parametrize(("kind", "options"), MODULES, ids=str)
def test_values_and_gradients(kind, options, lengths):
    check_values_and_gradients(kind(INPUTS, UNITS, **options), lengths)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_values_and_gradients_of_the_kernel(kind):
    module = kind(INPUTS, UNITS, bidirectional=True)
    check_values_and_gradients(module, LENGTHS, implementation="pallas")


@pytest.mark.parametrize(("kind", "options"), MODULES, ids=str)
def test_to_torch_loads_and_gives_the_same_results(kind, options):
    module, nonlinearity = kind(INPUTS, UNITS, **options), options.get("nonlinearity")
    layer, _ = from_torch(module.state_dict(), nonlinearity=nonlinearity)
    params = random_params(layer)
    module.load_state_dict(to_torch(layer, params))
    state, ys = jrnn.run(layer, params, XS)
    assert_close((stacked(state), ys), numpy(run_torch(module, *tensors([XS]))))
    again = from_torch(module.state_dict(), nonlinearity=nonlinearity)[1]
    jax.tree.map(np.testing.assert_array_equal, again, params)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (
            jrnn.Stack([jrnn.LSTMCell(UNITS, forget_bias=1.5), jrnn.LSTMCell(UNITS)]),
            {"num_layers": 2},
        ),
        (jrnn.Bidirectional(jrnn.LSTMCell(UNITS)), {"bidirectional": True}),
        (jrnn.LSTMCell(UNITS, projection_size=2), {"proj_size": 2}),
    ],
    ids=["forget bias", "no stack", "bare projection"],
)
def test_to_torch_from_layers_made_here(layer, options):
    module, params = nn.LSTM(INPUTS, UNITS, **options), random_params(layer)
    module.load_state_dict(to_torch(layer, params))
    assert_close(jrnn.run(layer, params, XS)[1], numpy(run_torch(module, *tensors([XS]))[1]))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells_go_both_ways(kind):
    source, target = kind(INPUTS, UNITS), kind(INPUTS, UNITS)
    stack, params = from_torch(
        source.state_dict(), nonlinearity=getattr(source, "nonlinearity", None)
    )
    target.load_state_dict(to_torch(stack.layers[0], params[0]))
    state, _ = jrnn.run(stack, params, XS)
    for cell in (source, target):
        expected = None
        for x in tensors(XS.swapaxes(0, 1)):
            expected = cell(x, expected)
        assert_close([part[0] for part in stacked(state)], jax.tree.leaves(numpy(expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_wrapped_model_saved_as_safetensors(dtype, tmp_path):
    rnn = nn.GRU(INPUTS, UNITS, **STACKED)
    model = nn.DataParallel(nn.ModuleDict({"rnn": rnn, "head": nn.Linear(8, 2)})).to(dtype)
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(model.state_dict(), path)
    sources = [safetensors.torch.load_file(path), safetensors.numpy.load_file(path)]
    converted = [from_torch(source, prefix="rnn.") for source in sources]
    _, expected = run_torch(rnn.float(), *tensors([XS]))
    for layer, params in converted:
        assert_close(jrnn.run(layer, params, XS)[1], numpy(expected))


def test_no_memory_is_shared_with_torch():
    module = nn.LSTM(INPUTS, UNITS, proj_size=1)
    layer, params = from_torch(dict(module.named_parameters()))
    before = jax.tree.map(np.array, params)
    for tensor in [*module.state_dict().values(), *to_torch(layer, params).values()]:
        tensor.zero_()
    jax.tree.map(np.testing.assert_array_equal, params, before)


def test_refuses_what_is_not_plain_weights():
    normalised = nn.utils.parametrizations.weight_norm(nn.LSTM(INPUTS, UNITS), "weight_hh_l0")
    with pytest.raises(ValueError, match=r"lacks 'weight_hh_l0'.*parametrizations"):
        from_torch(normalised.state_dict())
    with pytest.raises(ValueError, match=r"weight_ih_l0.*meta"):
        from_torch(nn.LSTM(INPUTS, UNITS, device="meta").state_dict())
    with pytest.raises(TypeError, match=r"state_dict\(\)"):
        from_torch(nn.LSTM(INPUTS, UNITS))


@pytest.mark.filterwarnings("ignore")  # PyTorch is moving its quantisation elsewhere
def test_the_advice_for_a_quantised_module_works():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.LSTM(3, 4))
    [quantised] = torch.ao.quantization.quantize_dynamic(model, {torch.nn.LSTM})
    with pytest.raises(ValueError, match=r"get_weight\(\) \| module\.get_bias\(\)"):
        from_torch(quantised.state_dict())
    _, params = from_torch(quantised.get_weight() | quantised.get_bias())
    assert_close(params, from_torch(model[0].state_dict())[1], 0.02)
