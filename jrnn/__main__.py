"""`python -m jrnn`: says whether the kernels run on this machine, and checks them if they do."""

import argparse
import platform
import sys
from importlib import metadata

import jax

from jrnn import _dispatch, _platform, _self_check
from pallas_kernels import target

_PACKAGES = ("jrnn", "jax", "jaxlib", "flax", "optax", "chex", "numpy")


def main() -> int:
    argparse.ArgumentParser(prog="python -m jrnn", description=__doc__).parse_args()
    installed = {each.name: each.version for each in metadata.distributions()}
    names = [*_PACKAGES, *sorted(name for name in installed if name.startswith("jax-cuda"))]
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(", ".join(f"{name} {installed.get(name, 'not installed')}" for name in names))

    device = target.default_device()
    print(f"Device: {device.device_kind}, one of {jax.local_device_count()}")
    if gpu := target.Target.of_device(device):
        print(
            f"Compute capability {device.compute_capability}, {gpu.sms} SMs, "
            f"{gpu.shared_bytes // 1024} KiB of shared memory a block, "
            f"{f'clusters of up to {gpu.max_cluster}' if gpu.max_cluster > 1 else 'no clusters'}"
        )
    if name := _dispatch.default_implementation():
        print(f"JRNN_IMPLEMENTATION makes {name} the default.")
    if reason := _platform.unsupported_reason():
        print(f"Everything runs on lax.scan: {reason}.")
        return 0

    print(
        "The kernels run here. Checking values and gradients against scan takes about a minute.\n"
    )
    passed = True
    for name, check in _self_check.checks():
        outcome = check()
        print(f"{name:<44}{outcome.text}", flush=True)
        passed &= outcome.passed
    if passed:
        print("\nAll agree with scan.")
    else:
        print(
            "\nPlease report this, with all of the above. Until then, set JRNN_IMPLEMENTATION=scan."
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
