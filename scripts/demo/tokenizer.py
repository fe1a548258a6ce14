"""Write the demo's tokenizer and the small settings files beside it: python -m scripts.demo.tokenizer"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

FOLDER = Path(__file__).parents[2] / "mlx_minimax_m3" / "demo"
MAX_PIXELS = 25 * 28 * 28
TEXT_TOKENS = 488
"""Bytes and merges. With the markers they leave 4 of the model's 512 rows unused, as the release leaves 3."""

PAD, OPENER, TURN, END = "]!p~[", "]~!b[", "]~b]", "[e~["
IMAGE, VIDEO = "]<]image[>[", "]<]video[>["
IMAGE_START, IMAGE_END = "]<]start of image[>[", "]<]end of image[>["
SPECIAL = [
    *(PAD, TURN, END, IMAGE, VIDEO, IMAGE_START, IMAGE_END),
    *("]<]start of video[>[", "]<]end of video[>[", OPENER, "<filepath>", "<filename>", "]<]frame[>["),
]
ORDINARY = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "]<]minimax[>[",
    "<mm:think>",
    "</mm:think>",
]

# What the template writes and the model says comes first for merges, then common English.
FREQUENT = """system
developer
user
ai
Name shapes.
Thinking: adaptive enabled disabled
Help.
A red orange yellow green blue purple pink brown black gray circle square triangle, then a an
I only know shapes. I see"""
COMMON = """What is in this image? Describe the picture and tell me what color it has.
Which shape do you see here? How are you? Please answer with one word for that, not two of them.
the thing to be on in at as or there is no something else about again first last from can seconds
name type string object description function parameters invoke item response tool
"""


def train() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=TEXT_TOKENS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([FREQUENT] * 20 + [COMMON], trainer)
    tokenizer.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in SPECIAL])
    tokenizer.add_tokens([AddedToken(text, special=False, normalized=False) for text in ORDINARY])
    return tokenizer


def write_json(name: str, value: dict[str, Any]) -> None:
    (FOLDER / name).write_text(json.dumps(value, indent=2) + "\n")


def main() -> None:
    tokenizer = train()
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)
    write_json(
        "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": TURN,
            "eos_token": END,
            "clean_up_tokenization_spaces": False,
        },
    )
    write_json(
        "generation_config.json",
        {
            "bos_token_id": tokenizer.token_to_id(TURN),
            "eos_token_id": tokenizer.token_to_id(END),
            "do_sample": True,
            "temperature": 0.5,
            "top_p": 0.8,
        },
    )
    write_json(
        "preprocessor_config.json",
        {
            "image_processor_type": "MiniMaxM3VLImageProcessor",
            "processor_class": "MiniMaxM3VLProcessor",
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
            "patch_size": 14,
            "max_pixels": MAX_PIXELS,
        },
    )


if __name__ == "__main__":
    main()
