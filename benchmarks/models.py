"""Random checkpoints for benchmarks."""

from pathlib import Path
from typing import Any

from tests.support.checkpoints import write_checkpoint

REAL_ATTENTION = {
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "sparse_block_size": 128,
    "sparse_topk_blocks": 16,
    "max_position_embeddings": 1_048_576,
}


def narrow_checkpoint(folder: Path, **overrides: Any) -> Path:
    """M3.1's attention and routing in two narrow FP32 layers, one dense and one of experts."""
    settings = REAL_ATTENTION | {"style": "M3.1", "num_hidden_layers": 2, "hidden_size": 128}
    return write_checkpoint(
        folder, **settings | {"num_local_experts": 16, "num_experts_per_tok": 4} | overrides
    )
