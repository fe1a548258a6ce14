"""Dispatches and Python time of one decode step at M3.1-Flash's full size, beside mlx-vlm.

The graphs are built and never evaluated, so this needs no weights and no GPU.
"""

import io
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from benchmarks.models import REAL_ATTENTION
from mlx_minimax_m3.config import Config
from mlx_minimax_m3.model.model import Model
from mlx_minimax_m3.ops import choice
from mlx_minimax_m3.ops.matrix import Matrix, Quant
from tests.support.checkpoints import tiny_config

FULL_SIZE = REAL_ATTENTION | {
    "style": "M3.1",
    "dense_layers": 3,
    "num_hidden_layers": 60,
    "vocab_size": 200_064,
    "hidden_size": 6144,
    "dense_intermediate_size": 12288,
    "intermediate_size": 3072,
    "shared_intermediate_size": 3072,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
CONTEXT, ROUNDS = 32_768, 15
# These share their input's memory and launch nothing.
VIEWS = {
    "Reshape",
    "Flatten",
    "Unflatten",
    "Squeeze",
    "ExpandDims",
    "Broadcast",
    "Transpose",
    "Slice",
    "Depends",
}


def full_size_model(**overrides: Any) -> Model:
    """In 4 bits, of unevaluated zeros."""
    model = Model(Config(Config.from_dict(tiny_config(**FULL_SIZE | overrides)).text, None))
    model.set_dtype(mx.bfloat16)
    for name, module in model.named_modules():
        if isinstance(module, Matrix):
            module.weight, module.scales, module.biases = mx.quantize(module.weight)
            object.__setattr__(module, "quant", Quant(64, 4))
        elif name.endswith("block_sparse_moe"):
            module.gate.set_dtype(mx.float32)
            module.e_score_correction_bias = module.e_score_correction_bias.astype(mx.float32)
    return model


def stepper(model: Model, kv_bits: int | None = None) -> Callable[[mx.array], mx.array]:
    """A function from the next token's embedding to its hidden state, with a long context behind it."""
    cache = model.make_cache(kv_bits)
    for layer in cache:
        layer.offset = CONTEXT
    return lambda x: model.text(x, [1], [cache]).states


def with_kernels(build: Callable[[], Any]) -> Any:
    """Call `build` with every kernel on. Without Metal, MLX adds kernels to a graph only while it exports."""
    results = []

    def traced(_: mx.array) -> None:
        results.append(build())
        raise StopIteration

    with choice.unchecked(), suppress(StopIteration):
        mx.export_function(print, traced, mx.zeros(1))
    return results[0]


def dispatches(model: Model, kv_bits: int | None = None) -> Counter[str]:
    """The operations of one step that depend on its token, less views."""

    def graph() -> str:
        step, dot = stepper(model, kv_bits), io.StringIO()
        x = mx.zeros((1, model.config.text.hidden_size), model.dtype)
        mx.export_to_dot(dot, x=x, out=step(x))
        return dot.getvalue()

    dot = with_kernels(graph)
    labels = dict(re.findall(r'(\d+) \[label ="(\w+)"', dot))
    users = defaultdict(list)
    for source, target in re.findall(r'"?(\w+)"? -> "?(\w+)"?', dot):
        users[source].append(target)
    reached, pending = set(), ["x"]
    while pending:
        fresh = set(users[pending.pop()]) - reached
        reached |= fresh
        pending += fresh
    return Counter(labels[node] for node in reached & labels.keys() if labels[node] not in VIEWS)


def peer_stepper() -> Callable[[], Any]:
    from mlx_vlm.models.minimax_m3_vl.config import TextConfig
    from mlx_vlm.models.minimax_m3_vl.language import LanguageModel

    model = LanguageModel(TextConfig.from_dict(tiny_config(**FULL_SIZE)["text_config"]))
    model.set_dtype(mx.bfloat16)
    nn.quantize(model)
    cache = model.make_cache()
    for layer in cache:
        layer.update_and_fetch(*[mx.zeros((1, 4, CONTEXT + 1, 128), mx.bfloat16)] * 2)
        layer.update_index_and_fetch(mx.zeros((1, 1, CONTEXT + 1, 128), mx.bfloat16))
    return lambda: model(mx.array([[1]]), cache=cache)


def main() -> None:
    model = full_size_model()
    step, peer = stepper(model), peer_stepper()

    def ours() -> mx.array:
        return model.logits(step(model.embed(mx.array([1]))))

    def best(build: Callable[[], Any]) -> float:
        times = []
        for _ in range(5):
            began = time.process_time()
            build()
            times.append(time.process_time() - began)
        return min(times)

    rounds = [(with_kernels(lambda: best(ours)), best(peer)) for _ in range(ROUNDS)]
    kernels, theirs = (1e3 * min(times) for times in zip(*rounds, strict=True))
    counts = [dispatches(full_size_model(num_hidden_layers=layers)).total() for layers in (59, 60)]
    print(f"One token after {CONTEXT:,}, 60 layers")
    print(f"dispatches                 {counts[1]:6}  ({counts[1] - counts[0]} for each expert layer)")
    print(f"ms to build, with kernels  {kernels:6.1f}")
    print(f"ms to build, mlx-vlm       {theirs:6.1f}  ({theirs / kernels:.1f}x)")


if __name__ == "__main__":
    main()
