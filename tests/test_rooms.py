"""Imports point down the list of rooms in docs/architecture.md."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ROOMS = [
    "__main__",
    "__init__",
    "cli",
    "api",
    "server",
    "train",
    "bench",
    "engine",
    "checkpoint",
    "chat",
    "model",
    "ops",
    "config",
    "home",
    "errors",
    "demo",
]
SOURCES = [*(ROOT / "cli").glob("*.py"), *(ROOT / "mlx_minimax_m3").rglob("*.py")]


def room_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return parts[parts[0] != "cli"]


def imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("room", ROOMS[:-1])
def test_a_room_imports_only_those_below_it(room):
    names = {name for file in SOURCES if room_of(file) == room for name in imports(file)}
    rooms = {name.split(".")[1] for name in names if name.startswith("mlx_minimax_m3.")}
    assert rooms <= set(ROOMS[ROOMS.index(room) :])
    assert not any(name.split(".")[0] in ("tests", "benchmarks", "torch", "transformers") for name in names)
    if room == "chat":
        assert not rooms & {"model", "ops"} and not any(name.startswith("mlx.") for name in names)


def test_every_source_is_in_a_room():
    assert set(map(room_of, SOURCES)) == set(ROOMS)
