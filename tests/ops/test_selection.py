"""The reference's block selection, however its queries and keys are tiled."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_minimax_m3.config import SparseConfig
from mlx_minimax_m3.ops import attention
from mlx_minimax_m3.ops.choice import portable


@pytest.mark.parametrize(("scores", "span"), [(1 << 21, 1 << 14), (640, 40), (8, 8)])
def test_selection_equals_numpys(monkeypatch, scores, span):
    monkeypatch.setattr(attention, "tile_scores", lambda: scores)
    monkeypatch.setattr(attention, "_SPAN", span)
    random, start = np.random.default_rng(0), 190
    queries, keys = random.standard_normal((21, 2, 16), "f"), random.standard_normal((1, 216, 16), "f")
    with portable():
        found = attention.select_blocks(
            mx.array(queries), mx.array(keys), start, SparseConfig(2, 16, 8, 4, 1)
        )
    for row, heads in enumerate(found.tolist()):
        own = (start + row) // 8
        best = (queries[row] @ keys[0, : own * 8].T).reshape(2, own, 8).max(-1).argsort()[:, -3:]
        assert [set(blocks) for blocks in heads] == [{own, *blocks} for blocks in best.tolist()]
