"""Streamed experts beside mlx-vlm's offload, under a memory cap of a quarter of the model, from a cold disk.

For Linux. The cap is a control group inside this process's own, which also bounds the page cache; where none
can be made it is RLIMIT_DATA, which does not. It needs 10 GB of disk for a few minutes.
"""

import argparse
import io
import math
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, redirect_stdout, suppress
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import mlx.core as mx
import numpy as np

from mlx_minimax_m3.checkpoint.binding import Checkpoint
from mlx_minimax_m3.checkpoint.memory import MemoryPlan
from mlx_minimax_m3.checkpoint.tensors import READERS, read_range
from mlx_minimax_m3.engine.loading import open_engine
from mlx_minimax_m3.engine.options import Options
from tests.support.checkpoints import _random, tensor_shapes, tiny_config
from tests.support.formats import write_folder

MIB = 1 << 20
CAP, POOL, PROMPT, REPLY = 768 * MIB, 192 * MIB, 256, 32
# FP32, because MLX's quantised products are so slow on a CPU that reads would not dominate.
SHAPE = {"hidden_size": 1024, "intermediate_size": 256, "num_local_experts": 128, "num_experts_per_tok": 4}
SHAPE |= {"num_hidden_layers": 8, "dense_layers": 0, "sparse_block_size": 128, "sparse_topk_blocks": 16}
TOKENS = np.random.default_rng(0).integers(0, 256, (1, PROMPT + REPLY))


def build(scratch):
    """A checkpoint in the release's layout, and mlx-vlm's repacked copy of it."""
    from mlx_vlm.moe_offload import repack

    config, random = tiny_config(**SHAPE), np.random.default_rng(0)
    config["text_config"]["pack_shared_expert"] = False
    # Drawing every number would take longer than the measurement, so experts are windows on one draw.
    noise = random.standard_normal(1 << 24, np.float32) / SHAPE["hidden_size"] ** 0.5
    tensors = {
        name: noise[(start := random.integers(1 << 23)) : start + math.prod(shape)].reshape(shape)
        if ".experts." in name
        else _random(name, shape, 0)
        for name, shape in tensor_shapes(config).items()
    }
    write_folder(scratch / "ours", config, tensors, shards=16)
    with redirect_stdout(io.StringIO()):
        repack(str(scratch / "ours"), str(scratch / "mlx-vlm"))


def evict(folder):
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def timed(forward, counts):
    """The same tokens go through every engine: a prompt in one chunk, then one at a time."""
    began, cpu = time.perf_counter(), time.process_time()
    mx.eval(forward(mx.array(TOKENS[:, :PROMPT])))
    read, (hits, misses), middle = disk_bytes(), counts(), time.perf_counter()
    for position in range(PROMPT, PROMPT + REPLY):
        logits = np.array(forward(mx.array(TOKENS[:, position : position + 1])))
    seconds, (hits, misses) = time.perf_counter() - middle, np.subtract(counts(), (hits, misses))
    return {
        "prefill tok/s": PROMPT / (middle - began),
        "decode tok/s": REPLY / seconds,
        "MiB from disk a token": (disk_bytes() - read) / REPLY / MIB,
        "hit %": 100 * hits / (hits + misses) if misses else 100,
        "CPU seconds": time.process_time() - cpu,
        "MLX peak MiB": mx.get_peak_memory() / MIB,
        "logits": logits,
    }


def ours(scratch, pool, rounds=1):
    options = Options(expert_cache=pool, context=PROMPT + REPLY, prefill_step=PROMPT)
    runner = open_engine(scratch / "ours", options, notify=lambda _: None).runner

    def once():
        cache = runner.make_cache()
        return timed(
            lambda tokens: runner.model(tokens, cache),
            lambda: [runner.stats().get(name, 0) for name in ("expert_hits", "expert_misses")],
        )

    return [once() for _ in range(rounds)][-1]


def mlx_vlm(scratch, pool):
    from mlx_vlm.utils import load_model

    model = load_model(scratch / "mlx-vlm", expert_cache_gb=pool / 1e9)
    language, store = model.language_model, model.moe_offload_store
    mx.eval(language(mx.array([[0]]), cache=language.make_cache()).logits)  # it compiles on first use
    evict(scratch)
    cache = language.make_cache()
    return timed(
        lambda tokens: language(tokens, cache=cache).logits,
        lambda: [store.stats()[name] for name in ("hits", "misses")],
    )


def disk_speed(scratch):
    """MiB a second when the same threads only read."""
    path, piece = max((scratch / "ours").glob("*.safetensors"), key=os.path.getsize), 4 * MIB
    offsets, into = range(0, path.stat().st_size - piece, piece), np.empty(piece, np.uint8)
    began = time.perf_counter()
    with ThreadPoolExecutor(READERS) as threads:
        list(threads.map(lambda offset: read_range(path, offset, into), offsets))
    return len(offsets) * piece / MIB / (time.perf_counter() - began)


@contextmanager
def control_group(cap):
    """Yields a new group's folder, or None."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = {line.split(":")[1]: line.split(":")[2] for line in lines}
    kind, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path(f"/sys/fs/cgroup/{kind}{own[kind]}") / f"m3-streaming-{os.getpid()}"
    try:
        group.mkdir()
        (group / limit).write_text(str(cap))
        made = True
    except OSError:
        made = False
    try:
        yield group if made else None
    finally:
        with suppress(FileNotFoundError):
            group.rmdir()


def enter(group, cap):
    if group:
        (group / "cgroup.procs").write_text(str(os.getpid()))
    elif cap:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))


def apart(function, *arguments, group=None, cap=None):
    """Run in a fresh process. None if it is killed for its memory."""
    process = ProcessPoolExecutor(1, get_context("spawn"), enter, (group, cap))
    with process, suppress(BrokenProcessPool):
        return process.submit(function, *arguments).result()


def show(results, expected):
    columns = [key for key in expected if key != "logits"]
    print("engine", *columns, "largest logit error", sep=" | ")
    for name, runs in results.items():
        if not all(runs):
            print(name, "killed at the cap", sep=" | ")
            continue
        figures = (f"{median(run[key] for run in runs):.1f}" for key in columns)
        error = max(np.abs(run["logits"] - expected["logits"]).max() for run in runs)
        print(name, *figures, f"{error:.0e}", sep=" | ")


def measure(scratch, rounds):
    plan = MemoryPlan.of(Checkpoint.open(scratch / "ours"), prefill_step=PROMPT)
    peak = plan.fitted(CAP, PROMPT + REPLY, POOL, PROMPT).peak(PROMPT + REPLY)
    print(
        f"Weights {plan.weights / MIB:.0f} MiB, pool {POOL / MIB:.0f} MiB, planned peak {peak / MIB:.1f} MiB."
    )
    results = {"ours": [], "mlx-vlm": []}
    with control_group(CAP) as group:
        evict(scratch)
        speed = apart(disk_speed, scratch, group=group, cap=CAP)
        print(f"Cap {CAP / MIB:.0f} MiB, by {'cgroup' if group else 'RLIMIT_DATA'}. Disk {speed:.0f} MiB/s.")
        for _ in range(rounds):
            for name, engine in (("ours", ours), ("mlx-vlm", mlx_vlm)):
                evict(scratch)
                results[name].append(apart(engine, scratch, POOL, group=group, cap=CAP))
    # One byte less than everything takes the streamed path, where the second round finds all that it needs.
    warm = {"resident": None, "pool of everything": plan.routed, "pool of all but one": plan.routed - 1}
    results |= {f"{name}, no cap": [apart(ours, scratch, pool, 2)] for name, pool in warm.items()}
    show(results, results["resident, no cap"][0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", default="/var/tmp", help="a folder on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        apart(build, Path(scratch))
        measure(Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
