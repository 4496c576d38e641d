"""One recurrent layer, measured in jrnn, cuDNN and Flax.

Training is the forward pass and the gradients of the inputs and all the weights, for a given
cotangent of the outputs. The input projection is included.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from cases import Shape
from harness import (
    QUICK_COMPILE,
    Measure,
    Queue,
    both_times,
    error_meter,
    jax_queue,
    milliseconds,
    normal,
)
from stopwatch import best_milliseconds

import jrnn


def draw_params(template: Any, hidden: int, dtype: str) -> Any:
    """Weights as PyTorch draws them."""
    random, bound = np.random.default_rng(0), hidden**-0.5
    return jax.tree.map(lambda x: random.uniform(-bound, bound, x.shape).astype(dtype), template)


def _training(forward: Callable[..., Any]) -> Callable[..., Any]:
    def train(params: Any, xs: Any, d_ys: Any, options: dict[str, Any]) -> Any:
        ys, pull_back = jax.vjp(lambda params, xs: forward(params, xs, options), params, xs)
        return ys, pull_back(d_ys.astype(ys.dtype))

    return train


class UsersCell(jrnn.GatedCell):
    """Four gates, like an LSTM, but other equations."""

    num_gates = 4

    def gates(self, unit_params: Any, state: Any, from_input: Any, from_hidden: Any) -> Any:
        a, b, c, d = (x + h for x, h in zip(from_input, from_hidden, strict=True))
        update = jax.nn.sigmoid(b) * jnp.tanh(c) * jax.nn.sigmoid(d)
        return jax.nn.sigmoid(a) * jnp.tanh(state) + update


def _layer(cell: str, hidden: int, variant: str) -> Any:
    kind = UsersCell if variant == "user's cell" else getattr(jrnn, f"{cell}Cell")
    return jrnn.Bidirectional(kind(hidden)) if variant == "both directions" else kind(hidden)


def _options(shape: Shape, variant: str) -> dict[str, np.ndarray]:
    random, (batch, steps, _, _) = np.random.default_rng(1), shape
    return {
        "lengths": {"lengths": random.integers(steps // 2, steps + 1, batch, np.int32)},
        "mask": {"mask": random.random((batch, steps)) < 0.8},
        "resets": {"resets": random.random((batch, steps)) < 0.05},
    }.get(variant, {})


@functools.cache
def _problem(shape: Shape, cell: str, dtype: str, variant: str) -> tuple[Any, tuple[Any, ...]]:
    """A function of `(params, xs, options)`, and NumPy arguments for `_training` of it."""
    batch, steps, inputs, hidden = shape
    layer = _layer(cell, hidden, variant)
    template = jax.eval_shape(lambda: layer.init(jax.random.key(0), inputs))
    xs = normal((batch, steps, inputs), 2).astype(dtype)
    d_ys = normal((batch, steps, layer.output_size), 3).astype(dtype)

    def forward(params: Any, xs: Any, options: Any, implementation: str = "pallas") -> Any:
        return jrnn.run(layer, params, xs, implementation=implementation, **options)[1]

    return forward, (draw_params(template, hidden, dtype), xs, d_ys, _options(shape, variant))


@functools.cache
def _compile_training(*case: Any) -> Any:
    forward, arguments = _problem(*case)
    return jax.jit(_training(forward)).lower(*arguments).compile()


@functools.cache
def _compile_reference(*case: Any) -> tuple[Any, Callable[[Any, Any], float]]:
    """Training on scan, at full float32 precision, and a meter for the error against it."""
    forward, arguments = _problem(*case)
    train = _training(functools.partial(forward, implementation="scan"))

    def reference(*arguments: Any) -> Any:
        return train(*jax.tree.map(lambda x: x.astype(jnp.float32), arguments[:3]), arguments[3])

    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(reference).lower(*arguments).compile(QUICK_COMPILE)
    return compiled, error_meter(_compile_training(*case).out_info, compiled.out_info)


def _measure_training(train: Any, case: tuple[Any, ...]) -> Measure:
    (reference, error), queue = _compile_reference(*case), jax_queue()

    def measure() -> dict[str, Any]:
        arguments = jax.device_put(_problem(*case)[1])
        call_time, gpu_time = both_times(lambda: train(*arguments), queue)
        return {
            "error": error(train(*arguments), reference(*arguments)),
            "train_ms": call_time,
            "train_gpu_ms": gpu_time,
            "peak_bytes": _peak_bytes(train),
        }

    return measure


def assumed_job(gpu: str, *case: Any) -> Measure:
    """The fused kernels with another GPU's instructions and limits."""
    forward, arguments = _problem(*case)
    with jrnn.assume_gpu(gpu):
        train = jax.jit(_training(forward)).lower(*arguments).compile()
    return _measure_training(train, case)


def scan_job(*case: Any) -> Measure:
    forward, arguments = _problem(*case)
    on_scan = jax.jit(_training(functools.partial(forward, implementation="scan")))
    return _measure_training(on_scan.lower(*arguments).compile(), case)


def jrnn_job(shape: Shape, cell: str, dtype: str, variant: str, inference: bool) -> Measure:
    """The fused kernels, checked against scan."""
    case = shape, cell, dtype, variant
    forward, arguments = _problem(*case)
    inputs = arguments[0], arguments[1], arguments[3]
    train, plain = (_compile_training(shape, cell, dtype, each) for each in (variant, ""))
    infer = jax.jit(forward).lower(*inputs).compile() if inference else None
    measure_training = _measure_training(train, case)

    def measure() -> dict[str, Any]:
        facts = measure_training()
        if infer:
            on_device = jax.device_put(arguments)
            call = functools.partial(infer, on_device[0], on_device[1], on_device[3])
            (reference, error), gradients = _compile_reference(*case), train(*on_device)[1]
            facts["error"] = float(
                np.maximum(facts["error"], error((call(), gradients), reference(*on_device)))
            )
            facts["forward_ms"], facts["forward_gpu_ms"] = both_times(call, jax_queue())
        if variant:
            cases = (train, arguments), (plain, _problem(shape, cell, dtype, "")[1])
            calls = [functools.partial(call, *jax.device_put(given)) for call, given in cases]
            rounds = max(3, int(10 / facts["train_ms"]))
            varied_ms, plain_ms = best_milliseconds(calls, rounds, queued=20)
            facts["against_plain"] = varied_ms / plain_ms
        return facts

    return measure


def first_call_job(shape: Shape, cell: str, dtype: str) -> Measure:
    """Training from a cold start, which is timed with the machine to itself."""
    forward, arguments = _problem(shape, cell, dtype, "")

    def measure() -> dict[str, Any]:
        on_device, start = jax.block_until_ready(jax.device_put(arguments)), time.perf_counter()
        train = jax.jit(_training(forward)).lower(*on_device).compile()
        jax.block_until_ready(train(*on_device))
        return {
            "first_call_s": time.perf_counter() - start,
            "train_ms": milliseconds(lambda: train(*on_device)),
            "peak_bytes": _peak_bytes(train),
        }

    return measure


def _peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def flax_job(shape: Shape) -> Measure:
    """Flax's `OptimizedLSTMCell` in its `RNN`, in float32."""
    batch, steps, inputs, hidden = shape
    module = nn.RNN(nn.OptimizedLSTMCell(hidden))
    xs, d_ys = normal((batch, steps, inputs), 2), normal((batch, steps, hidden), 3)
    params = draw_params(jax.eval_shape(module.init, jax.random.key(0), xs), hidden, "float32")
    arguments = jax.device_put((params, xs, d_ys, {}))
    train = jax.jit(_training(lambda params, xs, _: module.apply(params, xs)))
    train = train.lower(*arguments).compile()
    return lambda: {"train_ms": milliseconds(lambda: train(*arguments))}


def cudnn_job(shape: Shape, cell: str, dtype: str, variant: str, inference: bool) -> Measure:
    """cuDNN through PyTorch, time-major as it prefers, replayed as a CUDA graph.

    Its one variant is "projected", to half the units.
    """
    import torch

    batch, steps, inputs, hidden = shape
    projection = {"proj_size": hidden // 2} if variant == "projected" else {}
    stream = _torch_stream()

    def build() -> tuple[Callable[[], Any], Callable[[], Any]]:
        options = {"device": "cuda", "dtype": getattr(torch, dtype)}
        module = getattr(torch.nn, cell)(inputs, hidden, **projection, **options)
        xs = torch.randn(steps, batch, inputs, requires_grad=True, **options)
        d_ys = torch.randn(steps, batch, module.proj_size or hidden, **options)
        return (
            lambda: torch.autograd.grad(module(xs)[0], [xs, *module.parameters()], d_ys),
            torch.no_grad()(lambda: module(xs)),
        )

    def capture(call: Callable[[], Any]) -> Any:
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            call()
        return graph

    def stall() -> Any:
        torch.cuda._sleep(20_000_000)
        return stream.record_event()

    def replay_times(call: Callable[[], Any]) -> tuple[float, float]:
        queue = Queue(stall, torch.cuda.Event.query, lambda _: stream.synchronize())
        return both_times(capture(call).replay, queue)

    with torch.cuda.stream(stream):
        build()[0]()  # what cuDNN and cuBLAS allocate once isn't counted as the layer's memory
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        build()[0]()
        peak = torch.cuda.max_memory_allocated() - before
    torch.cuda.empty_cache()

    def measure() -> dict[str, Any]:
        facts = {}
        with torch.cuda.stream(stream):
            for name, call in zip(["train", "forward"][: 1 + inference], build(), strict=False):
                facts[f"{name}_ms"], facts[f"{name}_gpu_ms"] = replay_times(call)
        torch.cuda.empty_cache()
        return {**facts, "peak_bytes": peak}

    return measure


@functools.cache
def _torch_stream() -> Any:
    """A graph must be captured on the stream that warmed it up."""
    import torch

    return torch.cuda.Stream()
