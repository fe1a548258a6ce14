"""The inputs of goldens.npz, which scripts/make_training_goldens.py runs through transformers and TRL."""

from pathlib import Path

import numpy as np

from mlx_minimax_m3.train.settings import GrpoSettings

GOLDENS = Path(__file__).with_name("goldens.npz")
RANK, SCALE = 2, 1.5

_random = np.random.default_rng(5)
# The block budget is 32 tokens, and the first layer's attention is dense.
TOKENS = _random.integers(0, 480, 150).tolist()
SCORED = [*range(10, 45), *range(100, 150)]

GRPO = GrpoSettings(lora_scale=SCALE, temperature=0.8, kl_weight=0.3, clip=0.2)
PROMPTS = [_random.integers(0, 480, length).tolist() for length in (27, 45)]
REPLIES = [[_random.integers(0, 480, length).tolist() for length in (1, 12, 20)] for _ in PROMPTS]
REWARDS = [[0.0, 1.0, 0.25], [2.0, -1.0, 2.0]]
DRIFT = _random.normal(0, 0.25, sum(len(reply) for group in REPLIES for reply in group)).astype(np.float32)
"""How far the old policy's log-probabilities lie from the current ones: enough to clip on both sides."""


def random_factors(shapes, seed=0):
    random = np.random.default_rng(seed)
    return {path: random.normal(0, 0.08, shape).astype(np.float32) for path, shape in shapes.items()}
