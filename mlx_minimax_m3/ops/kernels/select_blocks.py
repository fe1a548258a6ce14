"""Block selection: each block's score, then the best blocks."""

import mlx.core as mx

from mlx_minimax_m3.config import SparseConfig
from mlx_minimax_m3.ops.kernels.caches import cache_constants, in_pieces
from mlx_minimax_m3.ops.kernels.launch import FEW_ROWS, LANES, Launch, ceil_div, planner, require, scalar

# Block scores in one launch. This bounds its memory (16 MiB) and its work (137 GFLOP at the real sizes).
MAX_SCORES = 1 << 22
_SIMDS = 4


def select_blocks(
    index_queries: mx.array, index_keys: mx.array, start: int, sparse: SparseConfig
) -> mx.array | None:
    rows, heads, dim = index_queries.shape
    # Eight or more, so that MLX always passes the scores in the same address space.
    blocks = max((start + rows - 1) // sparse.block_size, 8)
    if rows > 4 * FEW_ROWS and rows * heads * blocks > MAX_SCORES:
        return in_pieces(
            lambda queries, at: select_blocks(queries, index_keys, start + at.start, sparse),
            index_queries,
            max(MAX_SCORES // (heads * blocks), 4 * FEW_ROWS),
        )
    cache = (index_keys.shape[2], index_keys.dtype, sparse.block_size)
    if not (
        runs := _plan(
            rows, heads, dim, index_queries.dtype, *cache, blocks, sparse.top_k, sparse.local_blocks
        )
    ):
        return None
    position = scalar(start)
    (scores,) = runs[0](inputs=[index_queries, index_keys, position])
    return runs[1](inputs=[scores, position])[0]


@planner("select_blocks")
def _plan(
    rows: int,
    heads: int,
    dim: int,
    dtype: mx.Dtype,
    width: int,
    cached: mx.Dtype,
    block_size: int,
    blocks: int,
    top_k: int,
    local: int,
) -> list[Launch]:
    require(top_k <= LANES, f"it selects at most {LANES} blocks")
    few, scorers = rows <= FEW_ROWS, rows * heads
    tiles, splits = (1, _SIMDS) if few else (2, 1)
    shared = {"HEADS": heads, "BLOCK": block_size, "LOCAL": min(local, top_k)}
    score = Launch(
        "score_blocks",
        {**cache_constants(dim, width, cached, block_size), **shared, "TILES": tiles, "SPLITS": splits},
        {"queries": dtype, "keys": cached, "start": mx.uint32},
        {"scores": ((scorers, blocks), mx.float32)},
        (ceil_div(scorers, _SIMDS // splits * tiles * 8), blocks, 1),
        _SIMDS,
    )
    top = Launch(
        "top_blocks",
        shared | {"TOP_K": top_k},
        {"scores": mx.float32, "start": mx.uint32},
        {"blocks": ((rows, heads, top_k), mx.uint32)},
        (scorers, 1, 1),
        simds=8 if few else 1,
    )
    return [score, top]
