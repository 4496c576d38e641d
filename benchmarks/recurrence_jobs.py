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
from harness import QUICK_COMPILE, Measure, milliseconds, normal, relative_error
from stopwatch import best_milliseconds

import jrnn


def _draw_params(template: Any, hidden: int, dtype: str) -> Any:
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

    return forward, (_draw_params(template, hidden, dtype), xs, d_ys, _options(shape, variant))


@functools.cache
def _compile_training(*case: Any) -> Any:
    forward, arguments = _problem(*case)
    return jax.jit(_training(forward)).lower(*arguments).compile()


def jrnn_job(shape: Shape, cell: str, dtype: str, variant: str, inference: bool) -> Measure:
    """The fused kernels, checked against scan at full float32 precision."""
    forward, arguments = _problem(shape, cell, dtype, variant)
    inputs = arguments[0], arguments[1], arguments[3]
    train, plain = (_compile_training(shape, cell, dtype, each) for each in (variant, ""))
    infer = jax.jit(forward).lower(*inputs).compile() if inference else None
    wide = jax.tree.map(lambda x: x.astype(np.float32), arguments[:3])
    with jax.default_matmul_precision("highest"):
        on_scan = jax.jit(_training(functools.partial(forward, implementation="scan")))
        reference = on_scan.lower(*wide, arguments[3]).compile(QUICK_COMPILE)

    def measure() -> dict[str, Any]:
        params, xs, d_ys, options = jax.device_put(arguments)
        expected = reference(*wide, options)
        facts = {
            "error": relative_error(train(params, xs, d_ys, options), expected),
            "train_ms": milliseconds(lambda: train(params, xs, d_ys, options)),
            "peak_bytes": _peak_bytes(train),
        }
        if infer:
            error = relative_error(infer(params, xs, options), expected[0])
            facts["error"] = float(np.maximum(facts["error"], error))
            facts["forward_ms"] = milliseconds(lambda: infer(params, xs, options))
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
    params = _draw_params(jax.eval_shape(module.init, jax.random.key(0), xs), hidden, "float32")
    arguments = jax.device_put((params, xs, d_ys, {}))
    train = jax.jit(_training(lambda params, xs, _: module.apply(params, xs)))
    train = train.lower(*arguments).compile()
    return lambda: {"train_ms": milliseconds(lambda: train(*arguments))}


def cudnn_job(shape: Shape, cell: str, dtype: str, inference: bool) -> Measure:
    """cuDNN through PyTorch, time-major as it prefers, replayed as a CUDA graph."""
    import torch

    batch, steps, inputs, hidden = shape
    stream = _torch_stream()

    def build() -> tuple[Callable[[], Any], Callable[[], Any]]:
        options = {"device": "cuda", "dtype": getattr(torch, dtype)}
        module = getattr(torch.nn, cell)(inputs, hidden, **options)
        xs = torch.randn(steps, batch, inputs, requires_grad=True, **options)
        d_ys = torch.randn(steps, batch, hidden, **options)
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

    def replay_time(call: Callable[[], Any]) -> float:
        return milliseconds(capture(call).replay, lambda _: torch.cuda.synchronize())

    with torch.cuda.stream(stream):
        build()[0]()  # what cuDNN and cuBLAS allocate once isn't counted as the layer's memory
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        build()[0]()
        peak = torch.cuda.max_memory_allocated() - before
    torch.cuda.empty_cache()

    def measure() -> dict[str, Any]:
        with torch.cuda.stream(stream):
            calls = zip(["train_ms", "forward_ms"][: 1 + inference], build(), strict=False)
            facts = {name: replay_time(call) for name, call in calls}
        torch.cuda.empty_cache()
        return {**facts, "peak_bytes": peak}

    return measure


@functools.cache
def _torch_stream() -> Any:
    """A graph must be captured on the stream that warmed it up."""
    import torch

    return torch.cuda.Stream()
