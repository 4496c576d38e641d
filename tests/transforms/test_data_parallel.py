"""examples/data_parallel.py gets the same losses however the batch is split."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from examples import data_parallel
from tests.promotion import default_promotion
from tests.support import assert_close

STEPS, BATCH_SIZE = 3, 8
ARGUMENTS = ["--steps", str(STEPS), "--batch-size", str(BATCH_SIZE)]


@pytest.fixture(scope="module", autouse=True)
def standard_promotion():
    """optax relies on it."""
    with default_promotion():
        yield


@pytest.fixture(scope="module")
def losses_on_one_device():
    model, losses = data_parallel.initial_model(), []
    train_step = jax.jit(data_parallel.train_step)
    for step in range(STEPS):
        model, loss = train_step(model, data_parallel.make_batch(step, BATCH_SIZE))
        losses.append(loss)
    return np.array(losses)


def printed_losses(output, method):
    return np.array(re.findall(rf"{method} step \d+: loss (\S+)", output), float)


@pytest.mark.slow
def test_pmap(losses_on_one_device, capsys):
    data_parallel.main([*ARGUMENTS, "--method", "pmap"])
    assert_close(printed_losses(capsys.readouterr().out, "pmap"), losses_on_one_device)


@pytest.mark.skipif("config.getoption('--gpu')", reason="the processes run on the CPU")
@pytest.mark.slow
def test_sharded_jit_in_two_processes(losses_on_one_device):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {
        name: value for name, value in os.environ.items() if "_proxy" not in name.lower()
    }
    environment |= {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, data_parallel.__file__, *ARGUMENTS, "--method", "jit"]
    command += ["--coordinator", address, "--processes", "2", "--process-id"]

    with contextlib.ExitStack() as stack:
        processes = []
        for index in "01":
            process = subprocess.Popen(
                [*command, index], env=environment, stdout=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=240)[0] for process in processes]

    assert [process.returncode for process in processes] == [0, 0]
    for output in outputs:
        assert "devices: 4, processes: 2" in output
        assert_close(printed_losses(output, "jit"), losses_on_one_device)


@pytest.mark.parametrize("arguments", [["--batch-size", "0"], ["--processes", "2"]])
def test_bad_arguments_are_refused_by_name(arguments, capsys):
    with pytest.raises(SystemExit):
        data_parallel.main(arguments)
    assert f"error: {arguments[0]}" in capsys.readouterr().err
