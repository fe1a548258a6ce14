"""Each operation's kernel, which has its reference's name and signature."""

from collections.abc import Callable
from typing import Any

from mlx_minimax_m3.ops.kernels.add_norm import add_norm
from mlx_minimax_m3.ops.kernels.make_heads import make_heads
from mlx_minimax_m3.ops.kernels.mix_experts import mix_experts
from mlx_minimax_m3.ops.kernels.project import project
from mlx_minimax_m3.ops.kernels.route import route
from mlx_minimax_m3.ops.kernels.select_blocks import select_blocks
from mlx_minimax_m3.ops.kernels.sparse_attention import sparse_attention

KERNELS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel
    for kernel in (add_norm, project, make_heads, select_blocks, sparse_attention, route, mix_experts)
}
