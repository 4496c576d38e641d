"""An exported function that takes or returns jrnn's own types is written and read again."""

import subprocess
import sys

import jax
import pytest

import jrnn
from tests.docs.samples import ROOT
from tests.recurrence.helpers import normal, random_params
from tests.support import assert_close

XS = normal(2, 5, 3)


def serialized(function, *arguments):
    return jax.export.export(jax.jit(function))(*arguments).serialize()


def assert_survives(function, *arguments):
    loaded = jax.export.deserialize(serialized(function, *arguments))
    assert_close(loaded.call(*arguments), jax.jit(function)(*arguments))


def test_states_go_in_and_out():
    layer = jrnn.Stack(
        [jrnn.LSTMCell(4), jrnn.LMUCell(4, order=2, theta=3.0), jrnn.AllStates(jrnn.SLSTMCell(4))]
    )
    params = random_params(layer, 3)
    assert_survives(
        lambda xs, state: jrnn.run(layer, params, xs, state, implementation="scan"),
        XS,
        layer.initial_state((2,)),
    )


def test_an_alignment():
    assert_survives(lambda xs: jrnn.ctc_align(xs, [[1, 2], [2, 2]], implementation="scan"), XS)


def test_a_decoding():
    assert_survives(jrnn.ctc_greedy_decode, XS)


@pytest.mark.slow
def test_another_process_needs_only_to_import_jrnn():
    stored = serialized(lambda x: (jrnn.LSTMState(h=x, c=-x), jrnn.CTCDecoding(x, x, 2 * x)), 1.0)
    script = """
import sys, jax, jrnn
state, decoding = jax.export.deserialize(bytearray(sys.stdin.buffer.read())).call(3.0)
assert type(state) is jrnn.LSTMState and (state.h, state.c, decoding.scores) == (3, -3, 6)
"""
    subprocess.run([sys.executable, "-c", script], input=stored, cwd=ROOT, check=True)
