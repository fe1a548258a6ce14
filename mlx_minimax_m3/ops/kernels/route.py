"""The router: logits, then the best experts and their weights."""

import mlx.core as mx

from mlx_minimax_m3.ops.kernels.launch import FEW_ROWS, LANES, Launch, planner, require

# Two floats for each stay in threadgroup memory.
_MAX_EXPERTS = 2048


def route(
    x: mx.array, gate: mx.array, bias: mx.array, top_k: int, scale: float
) -> tuple[mx.array, mx.array] | None:
    if not (runs := _plan(*x.shape, x.dtype, bias.size, gate.dtype, bias.dtype, top_k, scale)):
        return None
    logits = runs[0](inputs=[x, gate])[0] if len(runs) > 1 else x.astype(mx.float32) @ gate.T
    experts, weights = runs[-1](inputs=[logits, bias])
    return experts, weights


@planner("route")
def _plan(
    rows: int,
    hidden: int,
    dtype: mx.Dtype,
    experts: int,
    gate: mx.Dtype,
    bias: mx.Dtype,
    top_k: int,
    scale: float,
) -> list[Launch]:
    require(hidden % 8 == 0, f"it does not take rows of {hidden}")
    require(
        experts <= _MAX_EXPERTS and top_k <= min(LANES, experts), f"it does not pick {top_k} of {experts}"
    )
    top = Launch(
        "top_experts",
        {"EXPERTS": experts, "TOP_K": top_k, "SCALE": scale},
        {"logits": mx.float32, "bias": bias},
        {"experts": ((rows, top_k), mx.uint32), "weights": ((rows, top_k), mx.float32)},
        (rows, 1, 1),
        simds=1,
    )
    if rows > FEW_ROWS:
        return [top]
    constants, logits = {"HIDDEN": hidden, "EXPERTS": experts}, {"logits": ((rows, experts), mx.float32)}
    return [
        Launch("router_logits", constants, {"x": dtype, "gate": gate}, logits, (rows, experts, 1), 8),
        top,
    ]
