"""The one place that chooses between an operation's kernel and its MLX reference."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def operation(reference: Callable[P, R]) -> Callable[P, R]:
    """Mark the MLX reference of an operation that has a kernel."""
    return reference


@contextmanager
def portable() -> Iterator[None]:
    """Run references only. Kernels have no gradients."""
    yield
