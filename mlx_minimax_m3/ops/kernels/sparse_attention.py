"""Attention over the selected blocks: in parts for a few queries, whole for many."""

import math

import mlx.core as mx

from mlx_minimax_m3.ops.kernels.caches import cache_constants, in_pieces
from mlx_minimax_m3.ops.kernels.launch import FEW_ROWS, Launch, ceil_div, planner, require, scalar

# Queries in one launch: 275 GFLOP at the real sizes, which is too short for the GPU's watchdog.
MAX_ROWS = 4096
_MAX_HEADS = 16
_PART_KEYS = 128
_SIMDS = 4


def sparse_attention(
    queries: mx.array, kv: mx.array, blocks: mx.array, start: int, block_size: int
) -> mx.array | None:
    rows, heads, dim = queries.shape
    if rows > MAX_ROWS:
        return in_pieces(
            lambda piece, at: sparse_attention(piece, kv, blocks[at], start + at.start, block_size),
            queries,
            MAX_ROWS,
        )
    kv_heads, _, width = kv.shape
    _, index_heads, top_k = blocks.shape
    cache = (kv_heads // 2, width, kv.dtype, block_size)
    if not (runs := _plan(rows, heads, dim, queries.dtype, *cache, index_heads, top_k)):
        return None
    result = runs[0](inputs=[queries, kv, blocks, scalar(start)])
    return (runs[1](inputs=result) if rows <= FEW_ROWS else result)[0]


@planner("sparse_attention")
def _plan(
    rows: int,
    heads: int,
    dim: int,
    dtype: mx.Dtype,
    groups: int,
    width: int,
    cached: mx.Dtype,
    block_size: int,
    index_heads: int,
    top_k: int,
) -> list[Launch]:
    require(heads <= _MAX_HEADS * groups, f"more than {_MAX_HEADS} heads share a KV head")
    require(top_k * block_size % 16 == 0, "the selected keys are not a multiple of 16")
    constants = cache_constants(dim, width, cached, block_size)
    constants |= {"HEADS": heads // groups, "GROUPS": groups, "INDEX_HEADS": index_heads, "TOP_K": top_k}
    constants["SCALE"] = math.log2(math.e) / math.sqrt(dim)
    inputs = {"queries": dtype, "kv": cached, "blocks": mx.uint32, "start": mx.uint32}
    out = {"out": ((rows, heads, dim), dtype)}
    if rows > FEW_ROWS:
        return [Launch("attention_prefill", constants, inputs, out, (rows, groups, 1), _SIMDS)]
    count = ceil_div(top_k * block_size, _PART_KEYS)
    constants |= {"PARTS": count, "PART_KEYS": _PART_KEYS}
    parts = {"parts": ((rows * heads, count, dim + 4), mx.float32)}
    return [
        Launch("attention_decode", constants, inputs, parts, (count, groups, rows), _SIMDS),
        Launch(
            "merge_attention",
            {"DIM": dim, "PARTS": count},
            {"parts": mx.float32},
            out,
            (1, rows * heads, 1),
            1,
        ),
    ]
