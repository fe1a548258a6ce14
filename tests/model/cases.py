"""The models and inputs of tests/goldens, which scripts/make_goldens.py runs through transformers."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.support.checkpoints import MARKERS

GOLDENS = Path(__file__).parents[1] / "goldens"
COLUMNS = slice(5, None, 32)
"""The logits that are stored for every position, beside the position's best token."""
IMAGE, VIDEO = MARKERS["]<]image[>["], MARKERS["]<]video[>["]


@dataclass(frozen=True)
class Case:
    overrides: dict = field(default_factory=dict)
    text: int = 100
    """Tokens of text, shared out around the media."""
    media: tuple[tuple[int, int, int], ...] = ()
    """Frames, height and width. One frame is a picture."""
    kv_bits: int | None = None
    seed: int = 0

    def inputs(self):
        """Token ids, and the uint8 frames of each of the media."""
        rng = np.random.default_rng(self.seed)
        runs = np.array_split(rng.integers(0, min(MARKERS.values()), self.text), len(self.media) + 1)
        tokens = runs[0].tolist()
        for (frames, height, width), run in zip(self.media, runs[1:], strict=True):
            count = -(-frames // 2) * (height // 28) * (width // 28)
            tokens += [IMAGE if frames == 1 else VIDEO] * count + run.tolist()
        return np.array(tokens), [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in self.media]


# Unless overridden, the budget is 4 blocks of 8 tokens.
CASES = {
    "m3": Case(text=300),
    "m3.1": Case({"style": "M3.1"}, text=300),
    "image": Case(text=30, media=((1, 112, 168),)),
    "images": Case({"style": "M3.1"}, text=40, media=((1, 56, 140), (1, 28, 28), (1, 112, 84))),
    "video": Case(text=30, media=((7, 56, 84),)),
    "image-and-video": Case(text=30, media=((1, 84, 56), (4, 56, 56))),
    # Heads of 80 dimensions, as released, of which the last two are not rotated.
    "tower-heads": Case({"vision_config": {"hidden_size": 160}}, text=20, media=((4, 84, 56),)),
    "odd-blocks": Case({"sparse_block_size": 5, "sparse_topk_blocks": 3}),
    "unit-blocks": Case({"sparse_block_size": 1, "sparse_topk_blocks": 7}),
    "own-block-only": Case({"sparse_topk_blocks": 1}),
    "local-blocks": Case({"sparse_block_size": 4, "sparse_topk_blocks": 6, "sparse_local_block": 3}),
    "odd-heads": Case({"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 24}),
    "one-kv-head": Case({"num_key_value_heads": 1, "sparse_index_dim": 64}),
    "ungrouped-heads": Case({"num_key_value_heads": 4, "partial_rotary_factor": 1.0, "rope_theta": 100}),
    "odd-experts": Case(
        {
            "num_local_experts": 5,
            "num_experts_per_tok": 3,
            "shared_intermediate_size": 40,
            "routed_scaling_factor": 1.3,
            "moe_layer_freq": [1, 0, 1],
        }
    ),
    # Activations of random weights never reach the released limit of 7.
    "clamped": Case({"swiglu_limit": 0.8, "swiglu_alpha": 1.1, "rms_norm_eps": 0.05}),
    # These seeds keep every value clear of a rounding tie, as make_goldens.py checks.
    "kv4": Case(kv_bits=4, seed=4),
    "kv8": Case(text=50, kv_bits=8, seed=99),
    "m3.1-kv4": Case({"style": "M3.1"}, kv_bits=4),
}
RESAVED = {
    "sparse_block_size": 5,
    "sparse_topk_blocks": 3,
    "sparse_local_block": 2,
    "sparse_index_dim": 64,
    "sparse_attention_freq": [1, 0, 1],
    "partial_rotary_factor": 0.25,
    "rope_theta": 12345,
    "vision_config": {"rope_theta": 77.0},
}
"""The overrides of the config that goldens/resaved_config.json holds as transformers saves it."""
