"""From a model's name and options to a running engine. Memory is planned before anything is read."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

from mlx_minimax_m3.chat.processor import Processor
from mlx_minimax_m3.checkpoint.binding import Checkpoint
from mlx_minimax_m3.checkpoint.drafter import BoundDrafter
from mlx_minimax_m3.checkpoint.load import Progress, fill
from mlx_minimax_m3.checkpoint.machine import Machine
from mlx_minimax_m3.checkpoint.memory import MemoryPlan
from mlx_minimax_m3.checkpoint.source import DEMO, find_model
from mlx_minimax_m3.checkpoint.tensors import read_nothing
from mlx_minimax_m3.config import TextConfig, is_m3, read_json
from mlx_minimax_m3.engine.device import hold_memory, size_command_buffers
from mlx_minimax_m3.engine.disk_cache import DiskCache, identify
from mlx_minimax_m3.engine.drafting import Lookup
from mlx_minimax_m3.engine.dspark import DSparkDrafter, DSparkRunner
from mlx_minimax_m3.engine.options import Options
from mlx_minimax_m3.engine.ranks import join
from mlx_minimax_m3.engine.request import Backend
from mlx_minimax_m3.engine.runner import Runner
from mlx_minimax_m3.engine.scheduler import Engine, Limits
from mlx_minimax_m3.engine.sharing import Member
from mlx_minimax_m3.errors import InputError
from mlx_minimax_m3.model.model import Model
from mlx_minimax_m3.ops.choice import prepare_kernels
from mlx_minimax_m3.ops.packing import FP4_GROUP

Notify = Callable[[str], None]
_log = logging.getLogger(__name__)
_DEFAULTS = Options()


def open_backend(
    source: str | Path | None,
    options: Options = _DEFAULTS,
    *,
    notify: Notify = _log.warning,
    progress: Progress | None = None,
) -> Backend:
    """Load a model of any family."""
    size_command_buffers()
    ranks = join()
    folder = find_model(source, notify)
    if ranks or is_m3(read_json(folder / "config.json")):
        return open_engine(folder, options, notify=notify, progress=progress)
    from mlx_minimax_m3.engine.other_families import open_other_family

    return open_other_family(folder, options, name=_name(folder), notify=notify)


def open_engine(
    folder: Path,
    options: Options = _DEFAULTS,
    *,
    notify: Notify = _log.warning,
    progress: Progress | None = None,
) -> Engine:
    """Load MiniMax-M3 or M3.1-Flash."""
    checkpoint = Checkpoint.open(folder)
    checkpoint.require_loadable()
    _check_kv_bits(checkpoint.config.text, options.kv_bits)
    processor = Processor(folder, checkpoint.config)
    adapter = None
    if options.adapter:
        from mlx_minimax_m3.checkpoint.adapter import Adapter

        adapter = Adapter.open(options.adapter, checkpoint)
    member = Member(ranks, checkpoint, options, notify) if (ranks := join()) else None
    if member:
        checkpoint = member.checkpoint
    plan = MemoryPlan.of(checkpoint, options.kv_bits, options.prefill_step)
    drafter = BoundDrafter.open(checkpoint) if options.draft == "dspark" else None
    if drafter:
        plan = drafter.added_to(plan)
    if adapter:
        plan = adapter.added_to(plan)
    machine = Machine.current()
    limits = _limits(plan, machine, options)
    hold_memory(machine.usable, plan.working(limits.context))

    model = member.model if member else Model(checkpoint.config)
    # Kernels are checked against the weights' formats before a byte of them is read.
    fill(model, checkpoint, read=read_nothing)
    for line in prepare_kernels(checkpoint.config.text, model.dtype, model.layers, options.kv_bits, notify):
        _log.info(line)
    fill(model, checkpoint, progress=progress)
    if adapter:
        adapter.apply(model, member.share if member else None)

    runner = (
        DSparkRunner(model, options.kv_bits, drafter.load()) if drafter else Runner(model, options.kv_bits)
    )
    disk = None
    if options.cache_dir:
        identity = identify(folder, options) + (member.label if member else "")
        disk = DiskCache(options.cache_dir, runner, identity)
    if member:
        runner, limits = member.start(runner, limits, disk)
        disk = disk and cast(DiskCache, runner)
    if drafter:
        make_drafter: Callable | None = partial(DSparkDrafter, cast(DSparkRunner, runner))
    else:
        make_drafter = None if options.draft == "off" else Lookup
    name = "demo" if folder == DEMO else _name(folder)
    return Engine(
        runner, processor, limits, name=name, detail=options.detail, drafter=make_drafter, disk=disk
    )


def _limits(plan: MemoryPlan, machine: Machine, options: Options) -> Limits:
    window = plan.config.context
    if options.context and options.context > window:
        raise InputError(f"--context is {options.context:,} tokens, but this model's window is {window:,}.")
    context = plan.require(machine, options.context)
    cache = (machine.usable - plan.weights - plan.working(context)) // plan.cache_per_token
    kept = window if options.prompt_cache is None else options.prompt_cache // plan.cache_per_token
    return Limits(context, cache, kept, plan.prefill_step, concurrent=options.max_concurrent)


def _check_kv_bits(config: TextConfig, bits: int | None) -> None:
    if bits and (config.head_dim % FP4_GROUP or config.sparse.index_dim % FP4_GROUP):
        raise InputError(f"--kv-bits needs heads whose size is a multiple of {FP4_GROUP}.")


def _name(folder: Path) -> str:
    """A folder's name or, for a snapshot in the hub's cache, its hub id."""
    folder = folder.absolute()
    if folder.parent.name == "snapshots":
        return folder.parents[1].name.removeprefix("models--").replace("--", "/")
    return folder.name
