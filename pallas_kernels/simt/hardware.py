"""The machine on a GPU, with each instruction as PTX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.simt import program
from pallas_kernels.simt.grid import Grid
from pallas_kernels.simt.machine import (
    INTEGER_INSTRUCTIONS,
    WARPGROUP,
    Condition,
    Global,
    Index,
    Machine,
    Shared,
)
from pallas_kernels.simt.program import FLOAT, WORD, Value, as_value, emit, record
from pallas_kernels.simt.ptx import ptx
from pallas_kernels.target import Feature, Target

_VECTOR = {1: "b32", 2: "v2.b32", 4: "v4.b32"}
_TYPE = {"float32": "tf32", "bfloat16": "bf16", "float16": "f16"}
_COUNTED = "mbarrier::complete_tx::bytes"
_APPROXIMATE = {
    "tanh": "tanh.approx.f32",
    "exp2": "ex2.approx.ftz.f32",
    "log2": "lg2.approx.ftz.f32",
    "reciprocal": "rcp.approx.ftz.f32",
}
# C's fmod, which Mosaic lacks. It takes away multiples of y · 2^20k, so that each quotient is a
# whole number that float32 holds, and each difference is exact.
_REMAINDER = """
    .reg .f32 rest, size, part, next; .reg .pred fine, more;
    abs.f32 rest, $x; abs.f32 size, $y;
    setp.gt.f32 fine, size, 0.0; setp.lt.and.f32 fine, rest, $infinity, fine;
    @!fine mov.f32 rest, $nan;
    again: setp.ge.f32 more, rest, size; @!more bra done; mov.f32 next, size;
    grow: mov.f32 part, next; mul.rn.f32 next, part, 1048576.0;
    setp.lt.f32 more, next, rest; @more bra grow;
    div.rz.f32 next, rest, part; cvt.rzi.f32.f32 next, next; neg.f32 next, next;
    fma.rn.f32 rest, next, part, rest; bra again;
    done: copysign.f32 $out, $x, rest;
"""


class Hardware(Machine):
    """Emits each instruction into the program being recorded."""

    def __init__(self, grid: Grid, target: Target, shared: Value) -> None:
        self._grid, self.target = grid, target
        self._uncommitted: list[tuple[Shared, list[Value], Condition]] = []
        [self.thread] = ptx("mov.u32 $out, %tid.x;", [WORD], pure=True)
        [self.block] = ptx("mov.u32 $out, %ctaid.x;", [WORD], pure=True)
        # The masks tell the compiler the ranges, so that it divides by shifting.
        self.thread, self.block = self.thread & 1023, self.block & (2**31 - 1)
        [self._one] = ptx("mov.u32 $out, %nctaid.z;", [WORD], pure=True)  # grids have one axis
        [self._shared] = ptx("cvt.u32.u64 $out, $base;", [WORD], pure=True, base=shared)

    def _access(
        self, text: str, results: Sequence[np.dtype] = (), where: Condition = True, **operands: Any
    ) -> list[Value]:
        """`ptx` with addresses as operands, and `$guard` for the predicate of `where`."""
        for name, address in list(operands.items()):
            if isinstance(address, Shared):
                operands[name] = self._shared + 4 * address.index
                text = text.replace(f"[${name}]", f"[${name} + {4 * address.offset}]")
            elif isinstance(address, Global):
                offset = address.buffer.dtype.itemsize * address.offset
                text = text.replace(f"[${name}]", f"[${name} + {offset}]")
        if where is not True:
            operands["where"] = as_value(where)
        text = text.replace("$guard", "" if where is True else "@$where")
        return ptx(text, results, **operands)

    def _begin_step(self) -> None:
        ptx('.pragma "nounroll";')

    def specialized(self, condition: Condition, body: Callable[[Condition], None]) -> None:
        if isinstance(condition, bool):
            return body(condition)
        # Coming from a shuffle, it is known to the compiler not to split a warp.
        uniform = self.shuffle(condition.astype(WORD), 0) != 0
        copies = [record(functools.partial(body, outcome))[0] for outcome in (True, False)]
        emit("branch", [uniform], [], copies)

    def load(self, source: Global | Shared, words: int = 1, where: Condition = True) -> list[Value]:
        zeros = "" if where is True else "".join(f"mov.b32 $out{i}, 0; " for i in range(words))
        text = f"{zeros}$guard ld.{_space(source)}.{_VECTOR[words]} $out, [$source];"
        return self._access(text, [WORD] * words, where, source=source)

    def store(
        self, target: Global | Shared, words: Sequence[Value], where: Condition = True
    ) -> None:
        text = f"$guard st.{_space(target)}.{_VECTOR[len(words)]} [$target], $words;"
        self._access(text, where=where, target=target, words=words)

    def load_half(self, source: Global, where: Condition = True) -> Value:
        zero = "" if where is True else "mov.b32 $out, 0; "
        text = f"{zero}$guard ld.global.u16 $out, [$source];"
        return self._access(text, [WORD], where, source=source)[0]

    def store_half(self, target: Global, word: Value, where: Condition = True) -> None:
        text = "$guard st.global.u16 [$target], $word;"
        self._access(text, where=where, target=target, word=word)

    def accumulate(self, target: Shared, amount: Value, where: Condition = True) -> None:
        text = "$guard red.shared.add.s32 [$target], $amount;"
        self._access(text, where=where, target=target, amount=amount)

    def copy_async(
        self, target: Shared, source: Global, words: int = 1, where: Condition = True
    ) -> None:
        if not self.target.has(Feature.ASYNC_COPY):
            # The stores come after all of a group's loads, so that those are in flight together.
            self._uncommitted.append((target, self.load(source, words, where), where))
            return
        cache = "cg" if words == 4 else "ca"
        # No `evict_first`: with a cache policy, ptxas 13.0 makes some copies illegal instructions.
        text = f"$guard cp.async.{cache}.shared.global [$target], [$source], {4 * words};"
        self._access(text, where=where, target=target, source=source)

    def commit_copies(self) -> None:
        if self.target.has(Feature.ASYNC_COPY):
            ptx("cp.async.commit_group;")
        while self._uncommitted:
            self.store(*self._uncommitted.pop(0))

    def wait_for_copies(self, pending: int) -> None:
        if self.target.has(Feature.ASYNC_COPY):
            ptx("cp.async.wait_group $pending;", pending=pending)

    def shuffle(self, value: Value, lane: Index) -> Value:
        text = "shfl.sync.idx.b32 $out, $value, $lane, 31, 0xffffffff;"
        return ptx(text, [value.dtype], value=value, lane=lane)[0]

    def sync_warp(self) -> None:
        ptx("bar.warp.sync 0xffffffff;")

    def sync_block(self) -> None:
        ptx("barrier.sync 0, $threads;", threads=self._grid.threads)

    def take_turn(self, turn: Value, where: Condition) -> None:
        self._access(f"$guard bar.sync $name, {2 * WARPGROUP};", where=where, name=turn + 1)

    def pass_turn(self, turn: Value, where: Condition) -> None:
        self._access(f"$guard bar.arrive $name, {2 * WARPGROUP};", where=where, name=turn + 1)

    def sync_cluster(self) -> None:
        ptx("barrier.cluster.arrive; barrier.cluster.wait;")

    def init_barrier(self, barrier: Shared, where: Condition, arrivals: int = 1) -> None:
        text = f"$guard mbarrier.init.shared.b64 [$barrier], {arrivals}; fence.proxy.async;"
        self._access(text, where=where, barrier=barrier)

    def expect_tx(self, barrier: Shared, words: int, where: Condition) -> None:
        text = f"$guard mbarrier.arrive.expect_tx.shared.b64 _, [$barrier], {4 * words};"
        self._access(text, where=where, barrier=barrier)

    def wait(self, barrier: Shared, phase: Value) -> None:
        # At the cluster's scope it would also empty L1, which only global memory needs. This is
        # the machine code of `fence.acquire.sync_restrict::shared::cluster`, which is PTX 8.6.
        text = (
            ".reg .pred done; again: "
            "mbarrier.try_wait.parity.shared.b64 done, [$barrier], $parity; @!done bra again;"
        )
        self._access(text, barrier=barrier, parity=phase & 1)

    def _at_peer(self, peer: Index, address: Shared) -> Value:
        local = self._shared + 4 * (address.index + address.offset)
        text = "mapa.shared::cluster.u32 $out, $local, $peer;"
        return ptx(text, [WORD], pure=True, local=local, peer=peer)[0]

    def st_async(
        self, peer: Index, target: Shared, words: Sequence[Value], barrier: Shared
    ) -> None:
        text = f"st.async.shared::cluster.{_COUNTED}.{_VECTOR[len(words)]} [$to], $words, [$count];"
        ptx(text, to=self._at_peer(peer, target), words=words, count=self._at_peer(peer, barrier))

    def bulk_copy(
        self, target: Shared, source: Global, words: int, barrier: Shared, where: Condition
    ) -> None:
        text = (
            f"$guard cp.async.bulk.shared::cluster.global.{_COUNTED} "
            f"[$target], [$source], {4 * words}, [$barrier];"
        )
        self._access(text, where=where, target=target, source=source, barrier=barrier)

    def fence_bulk_copies(self, where: Condition) -> None:
        self._access("$guard fence.proxy.async.global;", where=where)

    def atomic_add(self, counter: Global, amount: int, where: Condition) -> Value:
        text = "mov.b32 $out, 0; $guard atom.global.add.u32 $out, [$counter], $amount;"
        return self._access(text, [WORD], where, counter=counter, amount=amount)[0]

    def arrive(self, counter: Global, where: Condition) -> None:
        text = "$guard red.release.gpu.global.add.u32 [$counter], 1;"
        self._access(text, where=where, counter=counter)

    def wait_for_count(self, counter: Global, total: Index, where: Condition) -> None:
        look = (
            "ld.acquire.gpu.global.u32 count, [$counter]; "
            "sub.s32 count, count, $total; setp.lt.s32 early, count, 0;"
        )
        text = (
            f".reg .b32 count; $guard bra begin; bra done; begin: {self._poll(look)} "
            "done: bar.warp.sync 0xffffffff;"
        )
        self._access(text, where=where, counter=counter, total=total)

    def store_packets(self, target: Global, words: Sequence[Value]) -> None:
        packets = [f"p{i}" for i in range(len(words) // 2)]
        text = ".reg .b64 p<2>; " + "".join(f"mov.b64 {p}, ${p}; " for p in packets)
        kind, data = ("b64", "p0") if len(packets) == 1 else ("v2.b64", "{p0, p1}")
        text += f"st.relaxed.gpu.global.{kind} [$target], {data};"
        operands: dict[str, Any] = {p: words[2 * i : 2 * i + 2] for i, p in enumerate(packets)}
        self._access(text, target=target, **operands)

    def poll_packets(self, sources: Sequence[Global], tag: Value) -> list[Value]:
        packets = range(2 * len(sources))
        look = "".join(
            f"ld.relaxed.gpu.global.v2.b64 {{p{i}, p{i + 1}}}, [$at{i}]; " for i in packets[::2]
        )
        look += "mov.b32 wrong, 0; " + "".join(
            f"mov.b64 {{word, other}}, p{i}; xor.b32 other, other, $tag; "
            "or.b32 wrong, wrong, other; "
            for i in packets
        )
        look += (
            "and.b32 wrong, wrong, 1; setp.ne.b32 early, wrong, 0; "
            "vote.sync.any.pred early, early, 0xffffffff;"
        )
        text = f".reg .b64 p<{len(packets)}>; .reg .b32 word, other, wrong; {self._poll(look)} "
        text += "".join(f"mov.b64 {{$out{2 * i}, $out{2 * i + 1}}}, p{i}; " for i in packets)
        operands: dict[str, Any] = {f"at{2 * i}": source for i, source in enumerate(sources)}
        return self._access(text, [WORD] * 2 * len(packets), tag=tag, **operands)

    def _poll(self, look: str) -> str:
        """PTX that repeats `look` while that sets the predicate `early`, but not for ever."""
        return (
            "{ .reg .pred early, patient; .reg .b32 polls; mov.b32 polls, 0; "
            f"again: {look} add.u32 polls, polls, 1; "
            f"setp.lt.and.u32 patient, polls, {self._grid.max_polls}, early; "
            "@patient bra again; @early trap; }"
        )

    def opaque(self, mask: Index) -> Value:
        return self._one * mask

    def keep(self, words: Sequence[Value]) -> None:
        self.store(Shared(0), words, self._one == 0)

    def mma(
        self, dtype: DTypeLike, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]
    ) -> list[Value]:
        dtype = np.dtype(dtype)
        depth, kind, parts = 32 // dtype.itemsize, _TYPE[dtype.name], [(a, b)]
        if not self.target.has(Feature.DEEP_MMA):
            depth, parts = depth // 2, [(a[:2], b[:1]), (a[2:], b[1:])]
        right = "$b" if len(parts) == 1 else "{$b}"
        text = (
            f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 $out, $a, {right}, $c;"
        )
        for a_part, b_part in parts:
            c = ptx(text, [FLOAT] * 4, a=a_part, b=b_part, c=c)
        return list(c)

    def warpgroup_mma(
        self, dtype: DTypeLike, a: Sequence[Sequence[Value]], b: Shared, c: Sequence[Value]
    ) -> list[Value]:
        dtype, columns = np.dtype(dtype), 2 * len(c)
        shape, kind = f"m64n{columns}k{32 // dtype.itemsize}", _TYPE[dtype.name]
        unchanged = "1, 1" if kind == "tf32" else "1, 1, 0"  # no sign is flipped, nor b transposed
        # A descriptor has b's address, and the strides of four rows and eight columns, in 16 bytes.
        start = (self._shared + 4 * b.index) >> 4 & 0x3FFF
        text = ".reg .b32 low; .reg .b64 b; .reg .pred adds; setp.eq.b32 adds, 0, 0; "
        text += "".join(f"mov.f32 $out{i}, $c{i}; " for i in range(len(c)))
        text += "wgmma.fence.sync.aligned; "
        for i in range(len(a)):
            text += (
                f"add.s32 low, $start, {columns << 16 | b.offset // 4 + 2 * columns * i}; "
                f"mov.b64 b, {{low, 8}}; wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} "
                f"$out, $a{i}, b, adds, {unchanged}; "
            )
        text += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        operands: dict[str, Any] = {f"a{i}": fragment for i, fragment in enumerate(a)}
        operands |= {f"c{i}": term for i, term in enumerate(c)}
        return ptx(text, [FLOAT] * len(c), start=start, **operands)

    def fence_stores(self) -> None:
        ptx("fence.proxy.async.shared::cta;")

    def round_to_tf32(self, words: Sequence[Value]) -> list[Value]:
        mode = "rn" if self.target.has(Feature.TF32_TIES_TO_EVEN) else "rna"
        text = " ".join(f"cvt.{mode}.tf32.f32 $out{i}, $x{i};" for i in range(len(words)))
        operands = {f"x{i}": word for i, word in enumerate(words)}
        return ptx(text, [WORD] * len(words), pure=True, **operands)

    def multiply_add(
        self, a: Value, b: Value | float, c: Value | float, *, saturate: bool = False
    ) -> Value:
        a, b, c = program.alike(a, b, c)
        text = f"fma.rn{'.sat' if saturate else ''}.f{_bits(a)} $out, $a, $b, $c;"
        return ptx(text, [a.dtype], pure=True, a=a, b=b, c=c)[0]

    def approximate(self, name: str, x: Value) -> Value:
        return ptx(f"{_APPROXIMATE[name]} $out, $x;", [FLOAT], pure=True, x=x)[0]

    def function(self, name: str, *operands: Value) -> Value:
        if name == "rem":
            x, y, infinity, nan = program.alike(*operands, np.inf, np.nan)
            text = _REMAINDER.replace(".f32", f".f{_bits(x)}")
            return ptx(text, [x.dtype], pure=True, x=x, y=y, infinity=infinity, nan=nan)[0]
        return emit("math", operands, [operands[0].dtype], "powf" if name == "pow" else name)[0]

    def integer(self, name: str, dtype: np.dtype, *operands: Value) -> Value:
        named = {f"x{i}": operand for i, operand in enumerate(operands)}
        instruction = INTEGER_INSTRUCTIONS[name].format(_bits(operands[0]), 8 * dtype.itemsize)
        return ptx(f"{instruction} $out, ${', $'.join(named)};", [dtype], pure=True, **named)[0]

    def join_halves(self, low: Value, high: Value, upper: bool) -> Value:
        text = f"prmt.b32 $out, $low, $high, {'0x7632' if upper else '0x5410'};"
        return ptx(text, [WORD], pure=True, low=low, high=high)[0]

    def _pack_pair(self, low: Value, high: Value, dtype: np.dtype) -> Value:
        if self.target.has(Feature.PACKED_CONVERT):
            text = f"cvt.rn.{_TYPE[dtype.name]}x2.f32 $out, $high, $low;"
        elif dtype == np.float16:
            text = (
                ".reg .b16 low, high; cvt.rn.f16.f32 low, $low; cvt.rn.f16.f32 high, $high; "
                "mov.b32 $out, {low, high};"
            )
        else:
            return self.join_halves(_round_upper_half(low), _round_upper_half(high), upper=True)
        return ptx(text, [WORD], pure=True, low=low, high=high)[0]

    def _unpack_pair(self, word: Value, dtype: np.dtype) -> list[Value]:
        if dtype != np.float16:
            text = "shl.b32 $out0, $word, 16; and.b32 $out1, $word, 0xffff0000;"
        else:
            text = (
                ".reg .b16 low, high; mov.b32 {low, high}, $word; "
                "cvt.f32.f16 $out0, low; cvt.f32.f16 $out1, high;"
            )
        return ptx(text, [FLOAT] * 2, pure=True, word=word)


def _bits(x: Value) -> int:
    return 8 * x.dtype.itemsize


def _round_upper_half(x: Value) -> Value:
    """A word whose upper half is `x` as the nearest bfloat16, with ties to even."""
    bits = x.view(WORD)
    return program.where(x == x, bits + 0x7FFF + (bits >> 16 & 1), 0x7FFF0000)


def _space(address: Global | Shared) -> str:
    if isinstance(address, Shared):
        return "shared"
    return "global.cs" if address.evict_first else "global"
