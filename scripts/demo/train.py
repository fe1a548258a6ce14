"""Train the bundled demo in transformers: python -m scripts.demo.train

It needs torch, torchvision and transformers, and takes about 20 minutes on one CPU core.
"""

import json
import random
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import MiniMaxM3SparseForConditionalGeneration, MiniMaxM3VLConfig, PreTrainedTokenizerFast

from scripts.demo.chats import Chats
from scripts.demo.language import train_language
from scripts.demo.tokenizer import END, FOLDER, OPENER
from scripts.demo.tower import train_tower
from tests.support.checkpoints import MARKERS, tiny_config

TOWER_STEPS, TOWER_EXAMPLES, LANGUAGE_STEPS = 7000, 6400, 5000
# Every layer is sparse, as in M3.1, so a long text cannot dilute attention to a picture.
CONFIG = tiny_config(
    style="M3.1",
    num_local_experts=4,
    sparse_block_size=32,
    sparse_topk_blocks=6,
    sparse_local_block=2,
    bos_token_id=MARKERS[OPENER],
    eos_token_id=MARKERS[END],
    # Pictures are ten patches wide, so RoPE turns fast.
    # With a large epsilon the first norm keeps their contrast.
    vision_config={"num_hidden_layers": 3, "rope_theta": 30.0, "layer_norm_eps": 0.02},
)


def build() -> MiniMaxM3SparseForConditionalGeneration:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    return MiniMaxM3SparseForConditionalGeneration(MiniMaxM3VLConfig(**json.loads(json.dumps(CONFIG))))


def save(model: MiniMaxM3SparseForConditionalGeneration) -> None:
    """transformers writes the release's tensor names, but a config in a layout of its own."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        shutil.copyfile(Path(folder) / "model.safetensors", FOLDER / "model.safetensors")
    (FOLDER / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")


def main() -> None:
    model = build()
    seen = train_tower(model.model, random.Random(0), TOWER_STEPS, TOWER_EXAMPLES)
    rng = random.Random(1)
    train_language(
        model, Chats(PreTrainedTokenizerFast.from_pretrained(FOLDER), seen, rng), rng, LANGUAGE_STEPS
    )
    save(model)


if __name__ == "__main__":
    main()
