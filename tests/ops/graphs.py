"""The operations that a Mac would run for a graph. It is never evaluated, so it may be of any size."""

import math
import re
from typing import NamedTuple

import mlx.core as mx
import pytest

from benchmarks.step import VIEWS

_metal_kernel = mx.fast.metal_kernel
# One launch each on Metal, where the CPU back end spells them out.
_FUSED = [
    (mx, "quantize"),
    (mx, "dequantize"),
    (mx.fast, "rms_norm"),
    (mx.fast, "layer_norm"),
    (mx.fast, "rope"),
]
ATTENTION = "scaled_dot_product_attention"


class Node(NamedTuple):
    name: str
    """A primitive, or one of MLX's functions that Metal runs as one launch."""
    arguments: list
    inputs: list[tuple[int, ...]]
    largest: int
    """The bytes of its largest output."""


def trace(build, *inputs):
    """The launches that lead from `inputs` to what `build(*inputs)` returns, kernels included."""
    records = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx, "contiguous", lambda x: x)  # which MLX cannot export
        for module, name in _FUSED:
            patch.setattr(module, name, _one_launch(name, getattr(module, name)))
        patch.setattr(mx.fast, ATTENTION, _one_launch(ATTENTION, getattr(mx.fast, ATTENTION), _metal_fuses))
        mx.export_function(records.append, lambda _, *arrays: build(*arrays), mx.zeros(1), *inputs)
    nodes = (_node(record) for record in records if record["type"] == "primitive")
    return [node for node in nodes if node.name not in VIEWS | {"Split", "StopGradient", "View"}]


def _metal_fuses(queries, keys, _):
    """The rule of `has_fused_kernel` in MLX's backend/metal/scaled_dot_product_attention.cpp."""
    _, heads, rows, dim = queries.shape
    if rows > 8:
        return dim in (64, 72, 80, 96, 128)
    return dim in (64, 96, 128, 256) and rows * heads // keys.shape[1] <= 32


def _one_launch(name, function, fuses=lambda *_: True):
    def call(*arguments, **options):
        result = function(*arguments, **options)
        if not fuses(*arguments):
            return result
        inputs = [x for x in arguments if isinstance(x, mx.array)]
        like = [result] if isinstance(result, mx.array) else result
        names = ([f"{side}{i}" for i in range(len(arrays))] for side, arrays in (("x", inputs), ("y", like)))
        outputs = _metal_kernel(f"fused_{name}_0", *names, "")(
            inputs=inputs,
            output_shapes=[x.shape for x in like],
            output_dtypes=[x.dtype for x in like],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )
        return outputs[0] if isinstance(result, mx.array) else outputs

    return call


def _node(record):
    name, arguments = record["name"], record["arguments"]
    if name == "CustomKernel" and (fused := re.match(r"custom_kernel_fused_(\w+?)_0", arguments[0])):
        name = fused[1]
    largest = max(math.prod(shape) * dtype.size for _, shape, dtype in record["outputs"])
    return Node(name, arguments, [shape for _, shape, _ in record["inputs"]], largest)
