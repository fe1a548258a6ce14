"""Record transformers' logits for the cases of tests/model/cases.py: python -m scripts.make_goldens

It needs torch, torchvision and transformers. The tests that read its output need none of them.
"""

import tempfile
from typing import Any

import numpy as np
import torch
from transformers import (
    DynamicCache,
    MiniMaxM3SparseForConditionalGeneration,
    MiniMaxM3VLConfig,
    MiniMaxM3VLImageProcessor,
    MiniMaxM3VLVideoProcessor,
)

from tests.model.cases import CASES, COLUMNS, GOLDENS, RESAVED, Case
from tests.support.checkpoints import tiny_config, write_checkpoint

TIE_MARGIN = 3e-6
"""Two correct FP32 programs may round a value differently when it is closer than this to a tie."""


def rounded(x: torch.Tensor, bits: int) -> torch.Tensor:
    """What is left of `x` in a cache of `bits`, worked out from the formats' definitions."""
    if bits == 8:
        scale = x.abs().amax(-1, keepdim=True) / 127
        return (x / scale).round() * scale
    groups = x.unflatten(-1, (-1, 16))
    scale = (groups.abs().amax(-1, keepdim=True) / 6).to(torch.float8_e4m3fn).float()
    values = groups / scale
    # E2M1 counts in halves up to 2, in ones up to 4 and in twos up to 6.
    step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return (((values / step).round() * step).clamp(-6, 6) * scale).flatten(-2)


class RoundingCache(DynamicCache):
    """Rounds the keys, values and index keys of the sparse layers."""

    def __init__(self, config: Any, bits: int) -> None:
        super().__init__(config=config)
        self.bits, self.kinds = bits, config.layer_types

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, **kwargs: Any) -> Any:
        if self.kinds[layer] == "indexed_attention":
            keys, values = self._rounded(keys), self._rounded(values)
        return super().update(keys, values, layer, **kwargs)

    def update_compressed_states(self, index_keys: torch.Tensor, *args: Any) -> torch.Tensor:
        return super().update_compressed_states(self._rounded(index_keys), *args)

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        below, above = (rounded(x + nudge, self.bits) for nudge in (-TIE_MARGIN, TIE_MARGIN))
        assert torch.allclose(below, above, atol=1e-4), (
            "A value lies on a rounding tie: give the case another seed."
        )
        return rounded(x, self.bits)


def logits_of(case: Case) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        model, report = MiniMaxM3SparseForConditionalGeneration.from_pretrained(
            write_checkpoint(folder, **case.overrides), attn_implementation="eager", output_loading_info=True
        )
    assert not any(report.values()), report
    tokens, media = case.inputs()
    inputs = {"input_ids": torch.tensor(tokens)[None]}
    options = {"do_resize": False, "return_tensors": "pt", "input_data_format": "channels_last"}
    if images := [frames[0] for frames in media if len(frames) == 1]:
        inputs |= MiniMaxM3VLImageProcessor()(images, **options)
    if videos := [frames for frames in media if len(frames) > 1]:
        inputs |= MiniMaxM3VLVideoProcessor()(videos, **options)
    if case.kv_bits:
        inputs["cache"] = RoundingCache(model.config.text_config, case.kv_bits)
    with torch.no_grad():
        return model(**inputs).logits[0].numpy()


def main() -> None:
    for name, case in CASES.items():
        logits = logits_of(case)
        np.savez_compressed(GOLDENS / f"{name}.npz", logits=logits[:, COLUMNS], best=logits.argmax(-1))
    MiniMaxM3VLConfig(**tiny_config(**RESAVED)).to_json_file(GOLDENS / "resaved_config.json")


if __name__ == "__main__":
    main()
