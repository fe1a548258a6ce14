"""From a model's folder to a trained adapter. Every check comes before the weights load."""

from contextlib import nullcontext
from pathlib import Path

from mlx_minimax_m3.chat.processor import Processor
from mlx_minimax_m3.checkpoint.adapter import describe_base
from mlx_minimax_m3.checkpoint.binding import Checkpoint
from mlx_minimax_m3.checkpoint.inventory import Inventory
from mlx_minimax_m3.checkpoint.load import fill
from mlx_minimax_m3.checkpoint.machine import Machine, require_disk
from mlx_minimax_m3.checkpoint.sharding import tensor_obstacle, tensor_share
from mlx_minimax_m3.checkpoint.sizes import format_size
from mlx_minimax_m3.checkpoint.tensors import read_nothing
from mlx_minimax_m3.engine.device import hold_memory
from mlx_minimax_m3.engine.ranks import Ranks
from mlx_minimax_m3.engine.sharing import agree
from mlx_minimax_m3.model.model import Model
from mlx_minimax_m3.ops.choice import prepare_kernels
from mlx_minimax_m3.train.data import Dataset
from mlx_minimax_m3.train.folder import RunFolder
from mlx_minimax_m3.train.grpo import Grpo
from mlx_minimax_m3.train.learner import Learner
from mlx_minimax_m3.train.loop import Observer, run_steps
from mlx_minimax_m3.train.lora import initial_factors, lora_shapes
from mlx_minimax_m3.train.memory import Load, TrainingPlan
from mlx_minimax_m3.train.method import Method
from mlx_minimax_m3.train.passes import Passes
from mlx_minimax_m3.train.reward import Reward
from mlx_minimax_m3.train.settings import GrpoSettings, Run, Settings, flag
from mlx_minimax_m3.train.sft import Sft
from mlx_minimax_m3.train.team import Team

_QUIET = Observer()
# What all ranks must share, besides the settings. Paths may differ.
_SHARED = ("steps", "eval_every", "pass_tokens", "parallel")


def train(
    model: Path,
    run: Run,
    settings: Settings,
    reward: Reward | None = None,
    *,
    ranks: Ranks | None = None,
    observer: Observer = _QUIET,
) -> None:
    """Supervised, or with `GrpoSettings` and a `reward`, by GRPO."""
    everyone = Team(ranks)
    with everyone.together():
        checkpoint = Checkpoint.open(model)
        checkpoint.require_loadable()
        method = _method(checkpoint, run, settings, reward)
        data = _read(run.data, method, observer)
        held_out = _read(run.held_out, method, observer) if run.held_out else None
        base = describe_base(checkpoint)
        record = {"method": method.name, "model": base["identity"], "data": data.digest} | settings.record
        folder = RunFolder(run.output, record) if everyone.leads else None
    if ranks:
        shared = {flag(name): getattr(run, name) for name in _SHARED}
        with everyone.together():
            agree(ranks, checkpoint, record | shared | {"--held-out": held_out and held_out.digest})

    whole, machine = Inventory.of(checkpoint), Machine.current()
    longest, place = max(each.longest for each in (data, held_out) if each)
    load = method.load(longest)
    team = _team(ranks, whole, run, settings, load, machine)
    with team.together():
        plan = TrainingPlan.of(whole, settings, team.share)
        if plan.peak(load) > machine.usable:
            raise plan.refusal(load, machine, place)
        if folder:
            # The state is three times the adapter, and the old one stays until the new one is whole.
            require_disk(run.output, (3 if folder.step else 7) * plan.factors, "Saving this run")
    observer.notify(_summary(run, settings, data, plan, load, team))

    with folder or nullcontext():
        hold_memory(machine.usable, plan.activations(load))
        passes = Passes(
            _load(checkpoint, team, load, observer), settings.lora_scale, team.share, method.temperature
        )
        factors = initial_factors(
            lora_shapes(whole, settings.lora_targets, settings.lora_rank), settings.seed
        )
        method.start(Learner(passes, factors, settings, team), plan, load, machine.usable)
        del factors
        run_steps(method, run, data, held_out, folder, base, observer)


def _method(checkpoint: Checkpoint, run: Run, settings: Settings, reward: Reward | None) -> Method:
    shared = Processor(checkpoint.folder, checkpoint.config), checkpoint.config.text.context, run.pass_tokens
    if isinstance(settings, GrpoSettings) != bool(reward):
        raise TypeError("GRPO needs both its settings and a reward")
    return (
        Grpo(*shared, settings, reward)
        if isinstance(settings, GrpoSettings) and reward
        else Sft(*shared, settings)
    )


def _read(path: Path, method: Method, observer: Observer) -> Dataset:
    with observer.progress(f"Checking {path.name}") as progress:
        data = Dataset(path, method.render, method.settings.thinking, progress)
    for notice, row in data.notices.items():
        observer.notify(f"{row.place}: {notice}")
    return data


def _team(
    ranks: Ranks | None, whole: Inventory, run: Run, settings: Settings, load: Load, machine: Machine
) -> Team:
    """Data parallelism sends the least, so it is the default wherever the whole base fits."""
    if not ranks or run.parallel == "data":
        return Team(ranks)
    if not run.parallel:
        fits = all(ranks.gather(TrainingPlan.of(whole, settings).peak(load) <= machine.usable))
        if fits or tensor_obstacle(whole.config.text, ranks.size):
            return Team(ranks)
    return Team(ranks, tensor_share(whole, ranks.rank, ranks.size, inputs=True))


def _load(checkpoint: Checkpoint, team: Team, load: Load, observer: Observer) -> Model:
    if team.share and team.ranks:
        checkpoint = team.share.checkpoint(checkpoint)
        model: Model = team.share.model(team.ranks.group)
    else:
        model = Model(checkpoint.config)
    if load.writes:
        fill(model, checkpoint, read=read_nothing)
        prepare_kernels(checkpoint.config.text, model.dtype, model.layers, None, observer.notify)
    with observer.progress("Loading") as progress:
        fill(model, checkpoint, progress=progress)
    return model


def _summary(run: Run, settings: Settings, data: Dataset, plan: TrainingPlan, load: Load, team: Team) -> str:
    where = (
        f" on each of {team.ranks.size} {'tensor' if team.share else 'data'}-parallel ranks"
        if team.ranks
        else ""
    )
    epochs = run.steps * settings.batch_size / len(data)
    return (
        f"Training {plan.factors // 4:,} parameters up to step {run.steps:,}. "
        f"Rows: {len(data):,}, the longest of {data.longest[0]:,} tokens. Epochs: {epochs:,.1f}. "
        f"Planned memory: {format_size(plan.peak(load))}{where}."
    )
