"""The one place that chooses between an operation's kernel and its MLX reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import mlx.core as mx
import mlx.nn as nn

from mlx_minimax_m3.config import TextConfig

P = ParamSpec("P")
R = TypeVar("R")


def operation(reference: Callable[P, R]) -> Callable[P, R]:
    """Mark the MLX reference of an operation that has a kernel."""
    return reference


@contextmanager
def portable() -> Iterator[None]:
    """Run references only. Kernels have no gradients."""
    yield


def prepare_kernels(
    config: TextConfig,
    dtype: mx.Dtype,
    layers: Sequence[nn.Module],
    kv_bits: int | None,
    notify: Callable[[str], None],
) -> list[str]:
    """Check the kernels that a model needs, and switch on those that pass. Returns what was chosen, and why.

    `layers` are the text layers of a lazily loaded model, after any sharding. No weight is read.
    """
    return ["Kernels: none, because this machine has no Metal GPU. MLX's own operations run."]
