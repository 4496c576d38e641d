"""A GPU as data: its instructions, its limits and its speed. Nothing else names an architecture."""

import dataclasses
import enum
import math
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import jax

from pallas_kernels.simulation import simulating

OLDEST_CAPABILITY = (7, 5)
SM_REGISTERS = 65536
THREAD_REGISTERS = 255
_RESERVED_SHARED_BYTES = 1024  # Mosaic keeps a little of a block's shared memory, and aligns it
_PORTABLE_CLUSTER = 8
_SM_GROUPS = 8  # at most. A cluster lies within one group of SMs.


class Feature(enum.Flag):
    """Groups of instructions that only some GPUs have."""

    ASYNC_COPY = enum.auto()  # cp.async
    BFLOAT16 = enum.auto()  # in mma and in conversions
    TF32 = enum.auto()
    DEEP_MMA = enum.auto()  # mma.m16n8k16
    PACKED_CONVERT = enum.auto()  # two floats to two 16-bit numbers at once
    NAN_MAX = enum.auto()  # max.NaN and min.NaN
    TF32_TIES_TO_EVEN = enum.auto()  # cvt.rn.tf32
    CLUSTERS = enum.auto()  # with st.async, and barriers that count bytes
    BULK_COPY = enum.auto()
    WARPGROUP_MMA = enum.auto()  # wgmma, which later GPUs don't have

    AMPERE = ASYNC_COPY | BFLOAT16 | TF32 | DEEP_MMA | PACKED_CONVERT | NAN_MAX
    HOPPER = AMPERE | TF32_TIES_TO_EVEN | CLUSTERS | BULK_COPY


@dataclasses.dataclass(frozen=True)
class Target:
    """What kernels may use.

    Attributes:
        features: The optional instructions.
        sms: The number of streaming multiprocessors.
        shared_bytes: The most shared memory that one block can have.
        max_cluster: The most blocks in a cluster; 1 where there are no clusters.
        mma_cycles: How long one `mma` holds a tensor core, at the GPU's rated peak.
        held_sms: How many SMs other work may hold until a kernel has finished.
    """

    features: Feature
    sms: int
    shared_bytes: int
    max_cluster: int
    mma_cycles: int
    held_sms: int = 0

    @classmethod
    def of(cls, capability: tuple[int, int], sms: int, shared_bytes: int) -> Self:
        """The target for a compute capability and the limits that a device reports."""
        major = capability[0]
        if major in (9, 10):
            # SMs come in pairs, so from 114 up, some group of them has 16. A launch that finds no
            # room aborts the process.
            max_cluster = 16 if sms >= 114 else min(_PORTABLE_CLUSTER, sms)
            features = Feature.HOPPER | Feature.WARPGROUP_MMA if major == 9 else Feature.HOPPER
            return cls(features, sms, shared_bytes, max_cluster, 4)
        if major > 10:  # their bulk copy into a cluster's memory is a slow system call
            features = Feature.HOPPER & ~Feature.BULK_COPY
            return cls(features, sms, shared_bytes, min(_PORTABLE_CLUSTER, sms), 16)
        features = Feature.AMPERE if major == 8 else Feature(0)
        return cls(features, sms, shared_bytes, 1, 8 if capability == (8, 0) else 16)

    @classmethod
    def of_device(cls, device: Any) -> Self | None:
        """The target for a JAX device, or None if it is no CUDA GPU that the kernels run on."""
        major, _, minor = getattr(device, "compute_capability", "").partition(".")
        if not major.isdigit() or (capability := (int(major), int(minor))) < OLDEST_CAPABILITY:
            return None
        return cls.of(capability, device.core_count, device.shared_memory_per_block_optin)

    @property
    def shared_words(self) -> int:
        """The most 32-bit words of shared memory that a kernel can have in one block."""
        return (self.shared_bytes - _RESERVED_SHARED_BYTES) // 4

    @property
    def free_sms(self) -> int:
        """How many blocks are sure to be on the GPU at once, and so may wait for each other."""
        return self.sms - self.held_sms

    def free_sms_for_clusters(self, blocks: int) -> int:
        """`free_sms`, where each group of SMs gives only whole clusters of an even size."""
        if self.held_sms or blocks > self.max_cluster:
            return 0
        return self.sms - _SM_GROUPS * (blocks - 2)  # SMs come in pairs

    def beside_other_work(self) -> Self:
        """The same GPU, with up to half of its SMs held, as by a collective that awaits a peer.

        A kernel's other blocks still use every SM that happens to be free.
        """
        held = self.sms // 2
        in_one_group = math.ceil((self.sms - held) / _SM_GROUPS)
        max_cluster = min(self.max_cluster, _PORTABLE_CLUSTER, in_one_group)
        return dataclasses.replace(self, held_sms=held, max_cluster=max_cluster)

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def multiplies(self, dtype: Any) -> bool:
        """Whether the tensor cores take this type, float32 as TF32."""
        needs = {"float32": Feature.TF32, "bfloat16": Feature.BFLOAT16, "float16": Feature(0)}
        return self.has(needs[jax.numpy.dtype(dtype).name])

    def __and__(self, other: "Target") -> "Target":
        """What runs on both."""
        return Target(
            self.features & other.features,
            min(self.sms, other.sms),
            min(self.shared_bytes, other.shared_bytes),
            min(self.max_cluster, other.max_cluster),
            max(self.mma_cycles, other.mma_cycles),
            min(self.sms, other.sms) - min(self.free_sms, other.free_sms),
        )


# Compute capability, SMs, and KiB of shared memory a block. Real devices are never looked up here.
GPUS = {
    "T4": ((7, 5), 40, 64),
    "A100": ((8, 0), 108, 163),
    "RTX3090": ((8, 6), 82, 99),
    "L4": ((8, 9), 58, 99),
    "H100": ((9, 0), 132, 227),
    "B200": ((10, 0), 148, 227),
    "RTX5090": ((12, 0), 170, 99),
}
TARGETS = {name: Target.of(cc, sms, 1024 * kib) for name, (cc, sms, kib) in GPUS.items()}

# User contexts are part of jit's cache key, so a trace is never reused for another target.
_assumed = jax.make_user_context(default_value=None)
_pinned = jax.make_user_context(default_value=None)
_sharing = jax.make_user_context(default_value=False)


def assume_target(target: Target) -> AbstractContextManager[None]:
    """Keeps the kernels traced inside this context to what `target` has, and the device too."""
    return _assumed(target)


def assumed_target() -> Target | None:
    return _assumed.value


def pin_target(target: Target) -> AbstractContextManager[None]:
    """Makes `target` the current one, whatever the device is and whatever is assumed."""
    return _pinned(target)


def sharing_gpu() -> AbstractContextManager[None]:
    """Builds the kernels traced inside this context to finish `beside_other_work`."""
    return _sharing(True)


def current_target() -> Target:
    """What the kernels traced now are built for. With no GPU and none assumed, it is an H100."""
    if _pinned.value is not None:
        return _pinned.value.beside_other_work() if _sharing.value else _pinned.value
    real, assumed = None if simulating() else Target.of_device(default_device()), _assumed.value
    target = real & assumed if real and assumed else real or assumed or TARGETS["H100"]
    return target.beside_other_work() if _sharing.value or (real and _under_mps()) else target


def _under_mps() -> bool:
    """Whether NVIDIA's Multi-Process Service runs, whose clients use a GPU's SMs side by side."""
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
