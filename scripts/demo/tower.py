"""Stage one: teach the vision tower to put a picture's colour and shape into each of its tokens."""

import random
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import MiniMaxM3VLModel
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from scripts.demo.optimizer import Optimizer
from scripts.demo.pictures import COLORS, OTHER, Sample, sample

PATCH = 14
BATCH = 32


class Seen(NamedTuple):
    """A picture or clip as the language model gets it."""

    features: torch.Tensor
    """[pairs of frames, tokens, hidden]"""
    shape: int
    color: int


class Frequencies(nn.Module):
    """Takes the patch embedding's place in training: a linear map of a patch's low spatial frequencies.

    It has a twelfth of the weights, and is folded into the real embedding afterwards.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        waves = np.cos(np.pi * np.arange(PATCH)[:, None] * (np.arange(PATCH) + 0.5) / PATCH)
        # Brightness gets finer detail than the two colour differences.
        # Edges are weak beside the mean, so they are amplified.
        channels = [((0.3, 0.3, 0.4), 8, 3.0), ((0.7, -0.7, 0), 3, 3.0), ((0.4, 0.4, -0.8), 5, 3.0)]
        basis = [
            np.einsum("c,h,w->chw", mix, waves[u], waves[v]) * (gain + u + v if u + v else 1) / PATCH**2
            for mix, count, gain in channels
            for u in range(count)
            for v in range(count)
        ]
        self.basis = torch.tensor(np.array(basis), dtype=torch.float32).flatten(1)
        self.mix = nn.Linear(len(basis), width, bias=False)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.mix(patches @ self.basis.T) / 4

    def folded(self) -> torch.Tensor:
        """[width, 3, 2, PATCH, PATCH]. A pair's second frame is ignored, so a moving shape stays sharp."""
        first = (self.mix.weight @ self.basis / 4).view(-1, 3, PATCH, PATCH)
        return torch.stack([first, torch.zeros_like(first)], dim=2)


def _patches(batch: Sequence[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
    """Normalised patches [count, 3 * PATCH * PATCH] in merge-window order, and each sample's grid."""
    rows, grids = [], []
    for frames, _, _ in batch:
        t, h, w = len(frames), frames.shape[1] // PATCH, frames.shape[2] // PATCH
        windows = frames.reshape(t, h // 2, 2, PATCH, w // 2, 2, PATCH, 3).transpose(0, 1, 4, 2, 5, 7, 3, 6)
        rows.append(windows.reshape(-1, 3, PATCH**2))
        grids.append((t, h, w))
    mean, std = (255 * torch.tensor(values)[:, None] for values in (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD))
    return torch.from_numpy(np.concatenate(rows)).float().sub_(mean).div_(std).flatten(1), torch.tensor(grids)


def _loss(logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`logits` are the shapes', then the colours'. Only shapes have a colour."""
    shape, color = labels.T
    losses = cross_entropy(logits[:, : OTHER + 1], shape, reduction="none", label_smoothing=0.01)
    colors = cross_entropy(logits[:, OTHER + 1 :], color, reduction="none", label_smoothing=0.01)
    return ((losses + 0.5 * colors * (shape != OTHER)) * weights).sum() / BATCH


def train_tower(model: MiniMaxM3VLModel, rng: random.Random, steps: int, examples: int) -> list[Seen]:
    """Train the tower and projector. Of `examples` new pictures, return those that they get right."""
    tower, projector = model.vision_tower, model.multi_modal_projector
    width, classes = tower.config.hidden_size, OTHER + 1 + len(COLORS)
    embedding, tower.embeddings = tower.embeddings, Frequencies(width)
    heads = nn.ModuleDict(
        {
            "head": nn.Linear(projector.merge_linear_2.out_features, classes),
            "edge_head": nn.Linear(width, classes),
        }
    )
    trained = nn.ModuleList([tower, projector, heads])
    for module in trained.modules():
        if isinstance(module, nn.Linear):
            module.reset_parameters()
    optimizer = Optimizer(trained.named_parameters(), steps, 6e-3)
    history = []
    for step in range(steps):
        batch = [sample(rng, small=0.7 if step < 0.6 * steps else 0.25) for _ in range(BATCH)]
        patches, grids = _patches(batch)
        seen = model.get_image_features(patches, grids)
        labels = torch.tensor([item[1:] for item in batch])
        owner = torch.repeat_interleave(grids.prod(1))
        logits = heads["head"](torch.cat(seen.pooler_output))
        loss = _loss(logits, labels[owner[::4]], 4 / grids.prod(1)[owner[::4]])
        # The few patches on an edge hold all the evidence. A loss of their own spares attention the search.
        edges = (patches.view(-1, 3, PATCH**2)[:, :, ::5].std(dim=2).amax(dim=1) > 0.2).float()
        edges /= torch.bincount(owner, edges).clamp(min=1)[owner]
        loss += _loss(heads["edge_head"](seen.last_hidden_state[0]), labels[owner], edges)
        loss.backward()
        optimizer.step()
        history.append((logits[:, : OTHER + 1].argmax(1) == labels[owner[::4], 0]).float().mean().item())
        if step % 100 == 99:
            print(
                f"tower {step + 1}: shapes {np.mean(history[-100:]):.3f}, {time.process_time():.0f} s",
                flush=True,
            )

    found = []
    with torch.no_grad():
        for _ in range(examples // BATCH):
            batch = [sample(rng, small=0.5) for _ in range(BATCH)]
            for item, features in zip(
                batch, model.get_image_features(*_patches(batch)).pooler_output, strict=True
            ):
                shape, color = (
                    part.argmax() for part in heads["head"](features).mean(0).tensor_split([OTHER + 1])
                )
                if shape == item.shape and (shape == OTHER or color == item.color):
                    found.append(Seen(features.unflatten(0, (len(item.frames), -1)), item.shape, item.color))
        print(f"tower: {len(found)} of {examples} right")
        # The language model's own embeddings are of unit size.
        scale = torch.cat([item.features.flatten() for item in found]).square().mean().rsqrt()
        for parameter in projector.merge_linear_2.parameters():
            parameter *= scale
        embedding.proj.weight.copy_(tower.embeddings.folded())
    tower.embeddings = embedding
    return [item._replace(features=item.features * scale) for item in found]
