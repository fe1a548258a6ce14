"""The residual addition with the norm after it."""

import mlx.core as mx

from mlx_minimax_m3.ops.kernels.launch import Constant, Launch, planner, require

# Past this, a row no longer fits in its threadgroup's registers.
_MAX_HIDDEN = 16384


def add_norm(
    stream: mx.array, update: mx.array, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array] | None:
    if not (runs := _plan(*stream.shape, stream.dtype, update.dtype, weight.dtype, eps)):
        return None
    stream, normed = runs[0](inputs=[stream, update, weight])
    return stream, normed


@planner("add_norm")
def _plan(
    rows: int, hidden: int, dtype: mx.Dtype, update: mx.Dtype, weight: mx.Dtype, eps: float
) -> list[Launch]:
    require(hidden % 8 == 0 and hidden <= _MAX_HIDDEN, f"it does not take rows of {hidden}")
    require(update == dtype, "the stream and its update differ in type")
    constants: dict[str, Constant] = {"T": dtype, "HIDDEN": hidden, "EPS": eps}
    inputs = {"stream": dtype, "update": dtype, "weight": weight}
    outputs = dict.fromkeys(["new_stream", "normed"], ((rows, hidden), dtype))
    return [Launch("add_norm", constants, inputs, outputs, (1, rows, 1), simds=8)]
