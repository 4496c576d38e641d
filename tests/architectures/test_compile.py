"""Every kernel compiles for every GPU, within its shared memory and with few registers spilled.

Mosaic refuses a kernel that takes more shared memory than the GPU has, and ptxas an instruction
that it lacks. The machine code is checked for three known faults of ptxas's own.
"""

import re
import subprocess
import sys

import pytest

from pallas_kernels.target import GPUS, TARGETS
from tests.architectures.compile_for import schedules_of
from tests.docs.samples import ROOT

# Of one thread. The lattice for the longest rows of labels gives up speed to fit at all.
MOST_SPILLED_BYTES = {"ctc 31759": 2048}
USUALLY_SPILLED_BYTES = 256
# A descriptor is a pair of registers that starts at an even one. Any other stops the kernel with an
# illegal instruction, and ptxas 13.0 makes some for a `cp.async` with a cache policy.
ILLEGAL_DESCRIPTOR = re.compile(r"\bdesc\[UR\d*[13579]\]")
# This copies the low bits of a word to predicates. See `Machine.opaque`. Where it only restores
# predicates that were saved, the kernel has a `P2R` too.
JOINED_BIT_TESTS = re.compile(r"\bR2P\b")
LOOP = re.compile(r"(?=^(\.L_x_\d+):(.*)BRA[^\n]*\(\1\))", re.MULTILINE | re.DOTALL)
WEIGHTS_OR_RESULT = re.compile(
    r"HGMMA\S* R\d+, R(?P<weights>\d+)"
    r"|\*/\s+(?:@\S+ )?(?!ST|WARPSYNC|HGMMA)(?P<operation>[A-Z]\S*) (?P<result>R\d+)"
)


def lost_weights(report):
    """The registers that a loop gives to `wgmma` as weights, and only then writes.

    Its second step would multiply by something else. See `Machine.keep`.
    """
    lost = set()
    for kernel in report.split("Compiling entry function"):
        # A wait's slow path lies after the last exit, and jumps back.
        for _, body in LOOP.findall(kernel.rpartition("EXIT")[0]):
            kept, written = set(), set()
            for weights, operation, result in WEIGHTS_OR_RESULT.findall(body):
                if weights:
                    kept |= set(range(int(weights), int(weights) + 4)) - written
                else:
                    count = (
                        4 if ".128" in operation else 2 if re.search("64|WIDE", operation) else 1
                    )
                    written |= set(range(int(result[1:]), int(result[1:]) + count))
            lost |= kept & written
    return lost


@pytest.mark.parametrize("name", GPUS)
def test_every_kernel_compiles(name):
    command = [sys.executable, "-m", "tests.architectures.compile_for", name]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]

    reports = dict(part.split("\n", 1) for part in result.stdout.split("case ")[1:])
    assert {case.split()[0] for case in reports} == {
        *(kind.name for kind in schedules_of(TARGETS[name])),
        "ctc",
        "flags",
        "gate",
        "operations",
        "slices",
        "stages",
        "training",
        "transducer",
    }
    assert int(re.search(r"launches (\d+)", reports["training"])[1]) <= 7
    major, minor = GPUS[name][0]
    for case, report in reports.items():
        assert set(re.findall(r"for 'sm_(\d+)", report)) == {f"{major}{minor}"}, case
        spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", report)))
        assert spilled <= MOST_SPILLED_BYTES.get(case, USUALLY_SPILLED_BYTES), case
        assert re.search(r"\bEXIT\b", report), f"{case} has no machine code"
        assert "fused kernels 0" in report, case
        assert not ILLEGAL_DESCRIPTOR.findall(report), case
        assert "P2R" in report or not JOINED_BIT_TESTS.search(report), case
        assert "HGMMA" not in report or not lost_weights(report), case
