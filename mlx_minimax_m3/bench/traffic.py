"""The bytes that one decoded token must read. Bandwidth divided by them is a ceiling on speed."""

from mlx_minimax_m3.checkpoint.inventory import Inventory
from mlx_minimax_m3.checkpoint.names import is_routed, is_vision
from mlx_minimax_m3.ops.packing import row_bytes


def weight_bytes(model: Inventory) -> int:
    """Every always-on matrix but the embeddings, and a token's share of the routed experts."""
    text = model.config.text
    return sum(
        entry.nbytes * text.experts_per_token // text.experts if is_routed(name) else entry.nbytes
        for name, entry in model.matrices.items()
        if not is_vision(name) and not name.endswith("embed_tokens")
    )


def cache_bytes(model: Inventory, context: int, kv_bits: int | None) -> int:
    """A sparse layer reads its selected keys and values, and all index keys to select them."""
    text, sparse = model.config.text, model.config.text.sparse

    def row(dim: int) -> int:
        return row_bytes(dim, kv_bits) if kv_bits else dim * model.itemsize

    selected = min(context, sparse.budget) * 2 * text.kv_heads * row(text.head_dim)
    selecting = context * row(sparse.index_dim) * (context > sparse.budget)
    whole = context * 2 * text.kv_heads * text.head_dim * model.itemsize
    return sum(selected + selecting if is_sparse else whole for is_sparse in text.sparse_layers)
