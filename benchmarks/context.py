"""Prefill and decode by context length, beside mlx-lm and mlx-vlm on the same weights.

Caches are filled with random keys, since computing 32k tokens would take the peers many minutes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import mlx_lm.utils
import mlx_vlm.utils

from benchmarks.models import narrow_checkpoint
from mlx_minimax_m3.checkpoint.load import load_model

CHUNK, STEPS = 128, 8


def engines(folder):
    """For each engine: its forward pass, its cache maker, and a way to add keys, values and index keys to a layer."""
    ours = load_model(folder)
    lm = mlx_lm.utils.load_model(folder)[0]
    vlm = mlx_vlm.utils.load_model(folder).language_model

    def fill_ours(layer, keys, values, index):
        layer.append(mx.concatenate([keys[0], values[0]]), index[0])

    def fill_lm(layer, keys, values, index):
        layer[0].update_and_fetch(keys, values)
        layer[1].update_and_fetch(index, index[..., :0])

    def fill_vlm(layer, keys, values, index):
        layer.update_and_fetch(keys, values)
        layer.update_index_and_fetch(index)

    return {
        "ours": (ours, ours.make_cache, fill_ours),
        "mlx-lm": (lm, lm.make_cache, fill_lm),
        "mlx-vlm": (lambda tokens, cache: vlm(tokens, cache=cache).logits, vlm.make_cache, fill_vlm),
    }


def measure(engine, context, dtype):
    """Seconds for a chunk that ends at `context`, the MiB it needs beyond the cache, and seconds a decoded token."""
    forward, make_cache, fill = engine
    cache, tokens = make_cache(), mx.arange(CHUNK)[None]
    mx.random.seed(0)
    for layer in cache if context > CHUNK else ():
        fill(layer, *(mx.random.normal((1, n, context - CHUNK - 1, 128), dtype) for n in (4, 4, 1)))
    if context > CHUNK:
        mx.eval(forward(tokens[:, :1], cache))
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    began = time.perf_counter()
    mx.eval(forward(tokens, cache))
    prefill, memory = time.perf_counter() - began, (mx.get_peak_memory() - before) / 2**20
    steps = []
    for step in range(STEPS):
        began = time.perf_counter()
        mx.eval(forward(tokens[:, step : step + 1], cache))
        steps.append(time.perf_counter() - began)
    mx.clear_cache()
    return prefill, memory, min(steps)


def compare(folder, contexts, rounds):
    loaded = engines(folder)
    dtype = loaded["ours"][0].dtype
    print("context | prefill tok/s: ours, mlx-lm, mlx-vlm, gain | decode tok/s: the same | working MiB")
    for context in contexts:
        runs = [
            {name: measure(engine, context, dtype) for name, engine in loaded.items()} for _ in range(rounds)
        ]
        prefill, memory, decode = ([min(run[name][i] for run in runs) for name in loaded] for i in range(3))
        cells = [
            ", ".join(f"{tokens / seconds:.1f}" for seconds in times) + f", {min(times[1:]) / times[0]:.2f}x"
            for tokens, times in ((CHUNK, prefill), (1, decode))
        ]
        print(context, *cells, ", ".join(f"{size:.0f}" for size in memory), sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 1024, 4096, 8192, 32768])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--quantised", action="store_true", help="1,024-wide layers at 4 bits")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        if args.quantised:
            widths = (
                "hidden_size",
                "intermediate_size",
                "shared_intermediate_size",
                "dense_intermediate_size",
            )
            source = narrow_checkpoint(Path(scratch) / "source", **dict.fromkeys(widths, 1024))
            mlx_lm.convert(str(source), str(folder), quantize=True)
        else:
            narrow_checkpoint(folder)
        compare(folder, args.contexts, args.rounds)


if __name__ == "__main__":
    main()
