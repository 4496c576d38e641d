"""One recurrent layer, measured in jrnn, cuDNN and Flax.

Training is the forward pass and the gradients of the inputs and all the weights, for a given
cotangent of the outputs. The input projection is included.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import milliseconds, relative_error

Measure = Callable[[], dict[str, Any]]


class Shape(NamedTuple):
    batch: int
    steps: int
    inputs: int
    hidden: int


def _normal(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _draw_params(template: Any, hidden: int, dtype: str) -> Any:
    """Weights as PyTorch draws them."""
    import jax

    random, bound = np.random.default_rng(0), hidden**-0.5
    return jax.tree.map(lambda x: random.uniform(-bound, bound, x.shape).astype(dtype), template)


def _training(forward: Callable[..., Any]) -> Callable[..., Any]:
    import jax

    def train(params: Any, xs: Any, d_ys: Any, options: dict[str, Any]) -> Any:
        ys, pull_back = jax.vjp(lambda params, xs: forward(params, xs, options), params, xs)
        return ys, pull_back(d_ys.astype(ys.dtype))

    return jax.jit(train)


def _layer(cell: str, hidden: int, variant: str) -> Any:
    import jax
    import jax.numpy as jnp

    import jrnn

    class UsersCell(jrnn.GatedCell):
        """Four gates, like an LSTM, but other equations."""

        num_gates = 4

        def gates(self, unit_params: Any, state: Any, from_input: Any, from_hidden: Any) -> Any:
            a, b, c, d = (x + h for x, h in zip(from_input, from_hidden, strict=True))
            update = jax.nn.sigmoid(b) * jnp.tanh(c) * jax.nn.sigmoid(d)
            return jax.nn.sigmoid(a) * jnp.tanh(state) + update

    kind = {"LSTM": jrnn.LSTMCell, "GRU": jrnn.GRUCell}[cell]
    layer = UsersCell(hidden) if variant == "user's cell" else kind(hidden)
    return jrnn.Bidirectional(layer) if variant == "both directions" else layer


def _options(shape: Shape, variant: str) -> dict[str, np.ndarray]:
    random, (batch, steps, _, _) = np.random.default_rng(1), shape
    return {
        "lengths": {"lengths": random.integers(steps // 2, steps + 1, batch, np.int32)},
        "mask": {"mask": random.random((batch, steps)) < 0.8},
        "resets": {"resets": random.random((batch, steps)) < 0.05},
    }.get(variant, {})


def jrnn_job(shape: Shape, cell: str, dtype: str, variant: str = "", check: bool = True) -> Measure:
    """The fused kernels, checked against scan at full float32 precision."""
    import jax

    import jrnn

    batch, steps, inputs, hidden = shape
    layer = _layer(cell, hidden, variant)
    params = _draw_params(
        jax.eval_shape(lambda: layer.init(jax.random.key(0), inputs)), hidden, dtype
    )
    xs = _normal((batch, steps, inputs), 2).astype(dtype)
    d_ys = _normal((batch, steps, layer.output_size), 3).astype(dtype)
    params, xs, d_ys, options = jax.device_put((params, xs, d_ys, _options(shape, variant)))

    def forward(params: Any, xs: Any, options: Any, implementation: str = "pallas") -> Any:
        return jrnn.run(layer, params, xs, implementation=implementation, **options)[1]

    start = time.perf_counter()
    train = _training(forward).lower(params, xs, d_ys, options).compile()
    results = jax.block_until_ready(train(params, xs, d_ys, options))
    facts: dict[str, Any] = {"compile_s": time.perf_counter() - start}
    facts["peak_bytes"] = _peak_bytes(train)
    infer = None if variant else jax.jit(forward).lower(params, xs, options).compile()
    if check:
        wide = jax.tree.map(lambda x: np.asarray(x, np.float32), (params, xs, d_ys))
        with jax.default_matmul_precision("highest"):
            expected = _training(lambda *args: forward(*args, "scan"))(*wide, options)
        if infer:
            results, expected = (results, infer(params, xs, options)), (expected, expected[0])
        facts["error"] = relative_error(results, expected)

    def measure() -> dict[str, Any]:
        wait = jax.block_until_ready
        facts["train_ms"] = milliseconds(lambda: train(params, xs, d_ys, options), wait)
        if infer:
            facts["forward_ms"] = milliseconds(lambda: infer(params, xs, options), wait)
        return facts

    return measure


def _peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def flax_job(shape: Shape) -> Measure:
    """Flax's `OptimizedLSTMCell` in its `RNN`, in float32."""
    import flax.linen as nn
    import jax

    batch, steps, inputs, hidden = shape
    module = nn.RNN(nn.OptimizedLSTMCell(hidden))
    xs, d_ys = _normal((batch, steps, inputs), 2), _normal((batch, steps, hidden), 3)
    params = _draw_params(jax.eval_shape(module.init, jax.random.key(0), xs), hidden, "float32")
    arguments = jax.device_put((params, xs, d_ys, {}))
    train = _training(lambda params, xs, _: module.apply(params, xs)).lower(*arguments).compile()
    return lambda: {"train_ms": milliseconds(lambda: train(*arguments), jax.block_until_ready, 3)}


def cudnn_job(shape: Shape, cell: str, dtype: str) -> Measure:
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
        return milliseconds(capture(call).replay, lambda _: torch.cuda.synchronize(), 3)

    with torch.cuda.stream(stream):
        build()[0]()  # what cuDNN and cuBLAS allocate once isn't counted as the layer's memory
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        build()[0]()
        peak = torch.cuda.max_memory_allocated() - before

    def measure() -> dict[str, Any]:
        with torch.cuda.stream(stream):
            train, forward = map(replay_time, build())
        return {"train_ms": train, "forward_ms": forward, "peak_bytes": peak}

    return measure


@functools.cache
def _torch_stream() -> Any:
    """A graph must be captured on the stream that warmed it up."""
    import torch

    return torch.cuda.Stream()
