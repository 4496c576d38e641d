"""What users do with Flax's own layers works with jrnn's: partitioning, saving and summaries."""

import dataclasses
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jrnn
from tests.docs.samples import ROOT
from tests.interop.arrays import BATCH, INPUTS, UNITS, XS, randomized
from tests.support import assert_close

KEY = jax.random.key(0)
NORMAL = jax.nn.initializers.normal(0.5)
AXES = {
    "kernel_init": (None, "model"),
    "recurrent_kernel_init": ("model", None),
    "bias_init": ("model",),
}
SPECS = {
    "input_kernel": P(None, "model"),
    "recurrent_kernel": P("model", None),
    "bias": P("model"),
    "candidate_bias": P("model"),
}


def gru(partition=lambda initializer, axes: initializer):
    return jrnn.GRUCell(UNITS, **{name: partition(NORMAL, axes) for name, axes in AXES.items()})


def nested(cell):
    return jrnn.Stack([jrnn.Bidirectional(gru(), backward=cell)])


@pytest.fixture
def mesh():
    count = min(2, jax.device_count())
    with jax.set_mesh(jax.make_mesh((count,), ("model",), (AxisType.Auto,))):
        yield


class TestPartitionedInitializers:
    @pytest.mark.parametrize("partition", [nn.with_partitioning, nnx.with_partitioning])
    def test_a_cell_by_itself_draws_plain_arrays(self, partition):
        assert_close(gru(partition).init(KEY, INPUTS), gru().init(KEY, INPUTS), 0)

    @pytest.mark.parametrize("partition", [nn.with_partitioning, nn.with_logical_partitioning])
    def test_linen(self, partition):
        module, plain = jrnn.linen.RNN(nested(gru(partition))), jrnn.linen.RNN(nested(gru()))
        variables = module.init(KEY, XS)
        specs = nn.get_partition_spec(variables)["params"]["0"]
        assert specs == {"0": dict.fromkeys(SPECS, P()), "1": SPECS}
        assert_close(nn.unbox(variables), plain.init(KEY, XS), 0)
        assert_close(module.apply(variables, XS), plain.apply(nn.unbox(variables), XS))

    def test_nnx(self, mesh):
        module, plain = (
            jrnn.nnx.RNN(nested(cell), INPUTS, rngs=nnx.Rngs(0))
            for cell in (gru(nnx.with_partitioning), gru())
        )
        specs = nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(module)))
        assert specs["weights"][0][1] == SPECS
        assert module.weights[0][1]["input_kernel"][...].sharding.spec == P(None, "model")
        assert_close(module(XS), plain(XS))

    def test_a_cell_inside_flaxs_rnn(self):
        module = nn.RNN(jrnn.linen.Cell(gru(nn.with_partitioning)))
        variables = jax.eval_shape(module.init, KEY, XS)
        assert nn.get_partition_spec(variables) == {"params": {"cell": SPECS}}

    def test_a_cell_inside_all_states(self):
        module = jrnn.linen.RNN(jrnn.AllStates(gru(nn.with_partitioning)))
        assert nn.get_partition_spec(jax.eval_shape(module.init, KEY, XS)) == {"params": SPECS}

    def test_the_other_apis_box_is_refused(self):
        with pytest.raises(TypeError, match=r"Use flax\.nnx\.with_partitioning"):
            jrnn.nnx.RNN(gru(nn.with_partitioning), INPUTS, rngs=nnx.Rngs(0))

    def test_an_initializer_in_numpy_still_works(self):
        def initializer(key, shape, dtype):
            return np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(size=shape)

        cell = dataclasses.replace(gru(), kernel_init=nn.with_partitioning(initializer, ("a", "b")))
        variables = jrnn.linen.RNN(cell).init(KEY, XS)
        assert variables["params"]["input_kernel"].names == ("a", "b")


class TestStates:
    LAYER = jrnn.Stack([jrnn.LSTMCell(UNITS), jrnn.LMUCell(UNITS, order=2, theta=3.0)])

    def test_serialization(self):
        zeros = self.LAYER.initial_state((BATCH,))
        state = randomized(zeros)
        stored = serialization.to_state_dict(state)
        assert {key: list(each) for key, each in stored.items()} == {
            "0": ["h", "c"],
            "1": ["h", "memory"],
        }
        assert_close(serialization.from_bytes(zeros, serialization.to_bytes(state)), state, 0)
        with pytest.raises(ValueError, match=r"Missing field c .* LSTMState"):
            serialization.from_state_dict(zeros[0], stored["1"])

    @pytest.mark.slow
    def test_a_state_made_before_flax_is_imported_is_stored(self):
        script = (
            "import jrnn; state = jrnn.LSTMState(h=1.0, c=2.0); from flax import serialization;"
            "assert serialization.msgpack_restore(serialization.to_bytes(state)) == vars(state)"
        )
        subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)

    def test_tabulate(self):
        module = jrnn.nnx.RNN(self.LAYER, INPUTS, rngs=nnx.Rngs(0))
        plain = {"force_terminal": False, "width": 200}
        table = nnx.tabulate(module, XS, self.LAYER.initial_state((BATCH,)), console_kwargs=plain)
        assert table.count("c: float32[2,4]") == table.count("memory: float32[2,2]") == 2


class TestActivationsWithParameters:
    @pytest.mark.parametrize(
        ("cell_type", "field"),
        [
            (jrnn.ElmanCell, "activation"),
            (jrnn.LSTMCell, "state_activation"),
            (jrnn.GRUCell, "gate_activation"),
        ],
    )
    def test_they_warn(self, cell_type, field):
        for activation in (nnx.PReLU(), nnx.PReLU().__call__, nnx.Sequential(nnx.PReLU())):
            with pytest.warns(UserWarning, match=f"{field} holds parameters.*never trained") as w:
                cell_type(UNITS, **{field: activation})
            assert [warning.filename for warning in w] == [__file__]

    def test_plain_functions_do_not(self, recwarn):
        for activation in (nnx.Sequential(nnx.relu), jax.tree_util.Partial(nnx.elu, alpha=0.5)):
            jrnn.ElmanCell(UNITS, activation=activation)
        assert not recwarn.list
