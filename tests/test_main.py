"""`python -m jrnn` describes the machine, and fails if a kernel disagrees with scan."""

import re
import subprocess
import sys

import jax
import pytest

import jrnn
from jrnn import __main__ as command
from jrnn import _self_check
from jrnn._self_check._cases import UNROLLED
from pallas_kernels import simulate, transducer
from pallas_kernels.ctc import alignment
from pallas_kernels.recurrence import schedules
from pallas_kernels.recurrence.codegen.matmul import TensorCoreMatmul
from pallas_kernels.recurrence.passes.replay import FEWEST_TO_REPLAY
from pallas_kernels.simt.simulator.recorder import Recorder
from tests.docs.samples import ROOT


@pytest.fixture
def main(monkeypatch, capsys):
    """The command at small sizes. It returns the exit status and the output."""
    monkeypatch.setattr(sys, "argv", ["jrnn"])
    monkeypatch.setattr(_self_check, "BATCH", 3)
    monkeypatch.setattr(_self_check, "STEPS", 4)
    monkeypatch.setattr(_self_check, "CASES", [])
    small = {name: (min(size, 32), dtype) for name, (size, dtype) in _self_check.LAYERS.items()}
    monkeypatch.setattr(_self_check, "LAYERS", small | {"team": (128, "bfloat16")})
    return lambda: (command.main(), capsys.readouterr().out)


def test_without_a_gpu_it_says_why_scan_runs(main, monkeypatch):
    monkeypatch.setenv("JRNN_IMPLEMENTATION", "scan")
    with jax.default_device("cpu"):
        status, output = main()
    assert status == 0
    for part in (f"jax {jax.__version__}", "default device is a CPU", "makes scan the default"):
        assert part in output


@pytest.mark.slow
def test_it_checks_each_schedule_that_the_gpu_has(main, kernels, monkeypatch):
    monkeypatch.setattr(_self_check, "STEPS", FEWEST_TO_REPLAY)  # fewer are not cut into chunks
    with jrnn.assume_gpu("T4"):
        status, output = main()
    assert (status, output.count("times scan's speed")) == (0, 10), output
    assert output.count("not used on this GPU") == 2


@pytest.mark.slow
def test_a_wrong_mask_fails_one_of_its_random_problems(main, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("the fault is planted in the simulator, which runs on the CPU")
    monkeypatch.setattr(Recorder, "opaque", lambda self, mask: 3 + 0 * self.thread)
    monkeypatch.setattr(_self_check, "SCHEDULES", [])
    monkeypatch.setattr(_self_check, "CASES", UNROLLED[-1:])
    jax.clear_caches()  # of traces with the right masks
    try:
        with simulate():
            status, output = main()
    finally:
        jax.clear_caches()
    assert status == 1
    assert re.search("ElmanCell.*MISMATCH", output), output


@pytest.mark.slow
def test_a_wrong_kernel_fails_it(main, kernels, monkeypatch):
    receive = TensorCoreMatmul.receive
    monkeypatch.setattr(TensorCoreMatmul, "receive", lambda *given: receive(*given)[::-1])
    monkeypatch.setattr(_self_check, "SCHEDULES", [schedules.BlockSchedule])
    status, output = main()
    assert (status, output.count("MISMATCH"), output.count("times scan's speed")) == (1, 1, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "module", "kernel"),
    [("CTC alignment", alignment, "best_path"), ("transducer loss", transducer, "write_gradient")],
)
def test_a_wrong_lattice_kernel_fails_it(main, kernels, monkeypatch, check, module, kernel):
    right = getattr(module, kernel)

    def with_rows_reversed(*given, **options):
        return jax.tree.map(lambda x: x[::-1], right(*given, **options))

    monkeypatch.setattr(module, kernel, with_rows_reversed)
    monkeypatch.setattr(_self_check, "SCHEDULES", [])
    jax.clear_caches()  # of traces with the right kernel
    try:
        status, output = main()
    finally:
        jax.clear_caches()
    (mismatch,) = (line for line in output.splitlines() if "MISMATCH" in line)
    assert (status, mismatch.startswith(check)) == (1, True), output


@pytest.mark.gpu
@pytest.mark.default_flags
def test_as_a_user_runs_it():
    result = subprocess.run(
        [sys.executable, "-m", "jrnn"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "All agree with scan" in result.stdout
