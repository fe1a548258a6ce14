"""The one place that chooses between an operation's kernel and its MLX reference.

A variant is one operation's compiled sources, for one class of row counts. It runs only once this machine has
checked and timed it, so until `prepare_kernels` is called everything runs on the references.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import mlx.core as mx
import mlx.nn as nn

from mlx_minimax_m3.config import TextConfig
from mlx_minimax_m3.errors import InputError

if TYPE_CHECKING:
    from mlx_minimax_m3.ops.verdicts import Timing, Verdict

P = ParamSpec("P")
R = TypeVar("R")

# A kernel may take this many times as long as its reference: chains of launches are noisy, and they hide
# the Python time that a kernel saves.
_SLOWEST = 1.1


@dataclass
class Choice:
    """What may run. Launches are planned once for each `Choice`, so a change makes a new one."""

    kernels: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    approved: frozenset[str] | None = frozenset()
    """None approves every variant."""
    plans: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    variants: list[str] = field(default_factory=list)
    """Those that were planned, while every one is approved."""
    declined: dict[str, str] = field(default_factory=dict)
    """For each operation, the last reason that its kernel gave for leaving a call to the reference."""

    def allows(self, variant: str) -> bool:
        if self.approved is not None:
            return variant in self.approved
        if variant not in self.variants:
            self.variants.append(variant)
        return True


current = Choice()
_portable = ContextVar("portable", default=False)


def operation(reference: Callable[P, R]) -> Callable[P, R]:
    """Mark the MLX reference of an operation that has a kernel. A kernel declines a call with None."""
    name = reference.__name__

    @wraps(reference)
    def chosen(*args: P.args, **kwargs: P.kwargs) -> R:
        kernel = current.kernels.get(name)
        if kernel and not _portable.get() and (result := kernel(*args, **kwargs)) is not None:
            return result
        return reference(*args, **kwargs)

    return chosen


@contextmanager
def portable() -> Iterator[None]:
    """Run references only, in this thread. Kernels have no gradients."""
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)


@contextmanager
def unchecked() -> Iterator[Choice]:
    """Run every kernel that takes a call, with no verdict. This is how they are checked."""
    global current
    before = current
    _approve(None)
    try:
        yield current
    finally:
        current = before


def has_metal() -> bool:
    return mx.metal.is_available() and mx.default_device() == mx.gpu


def prepare_kernels(
    config: TextConfig,
    dtype: mx.Dtype,
    layers: Sequence[nn.Module],
    kv_bits: int | None,
    notify: Callable[[str], None],
    *,
    recheck: bool = False,
) -> list[str]:
    """Check the kernels that a model needs, and switch on those that pass. Returns what was chosen, and why.

    `layers` are the text layers of a lazily loaded model, after any sharding. No weight is read.
    """
    setting = os.environ.get("M3_KERNELS", "")
    if setting not in ("", "on", "off"):
        raise InputError(f"M3_KERNELS must be on or off, not {setting!r}.")
    if not has_metal():
        return ["Kernels: none, because there is no Metal GPU. MLX's own operations run."]
    if setting:
        _approve(None if setting == "on" else frozenset())
        return [f"Kernels: {'all, unchecked' if setting == 'on' else 'none'}, because M3_KERNELS={setting}."]

    from mlx_minimax_m3.ops.trials import trials_for
    from mlx_minimax_m3.ops.verdicts import verdicts_for

    trials = trials_for(config, dtype, layers, kv_bits)
    verdicts = list(zip(trials, verdicts_for(trials, notify, recheck), strict=True))
    passed = {timing.variant for _, verdict in verdicts for timing in verdict.timings if _wins(timing)}
    # Another model in this process keeps its kernels.
    _approve((current.approved or frozenset()) | passed)
    if failed := {trial.operation: verdict.failure for trial, verdict in verdicts if verdict.failure}:
        notify(
            f"MLX's own operations replace kernels that failed their check: {', '.join(failed)} "
            f"({next(iter(failed.values()))}). `m3 doctor` checks again."
        )
    return [f"{trial.operation} ({trial.label}): {_explain(verdict)}" for trial, verdict in verdicts]


def _approve(variants: frozenset[str] | None) -> None:
    from mlx_minimax_m3.ops.kernels.table import KERNELS

    global current
    current = Choice({} if variants == frozenset() else KERNELS, variants)


def _wins(timing: "Timing") -> bool:
    return timing.kernel <= _SLOWEST * timing.reference


def _explain(verdict: "Verdict") -> str:
    if verdict.failure:
        return f"reference, because the kernel failed: {verdict.failure}"
    if verdict.declined:
        return f"reference, because {verdict.declined}"
    return "; ".join(
        f"{'kernel' if _wins(t) else 'reference'} for {t.rows} row{'s' * (t.rows > 1)} "
        f"(kernel {t.kernel * 1e6:,.0f} µs, reference {t.reference * 1e6:,.0f} µs)"
        for t in verdict.timings
    )
