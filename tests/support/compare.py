"""Comparing models and folders."""

import mlx.core as mx
import numpy as np

from mlx_minimax_m3.checkpoint.load import load_model

TOKENS = mx.array([[(7 * i * i + 3) % 500 for i in range(40)]])
"""Past the tiny config's block budget."""


def logits_of(folder):
    return np.array(load_model(folder)(TOKENS).astype(mx.float32))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
