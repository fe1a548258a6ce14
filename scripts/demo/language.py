"""Stage two: teach the language model to answer from the tower's features, and its indexers where to look."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import MiniMaxM3SparseForConditionalGeneration
from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import apply_rotary_pos_emb

from scripts.demo.chats import Chats, Example
from scripts.demo.optimizer import Optimizer
from scripts.demo.tokenizer import IMAGE_END, IMAGE_START, TURN

BATCH_TOKENS = 1500


def _batches(
    chats: Chats, rng: random.Random, turns: Sequence[int], words: Sequence[int]
) -> list[list[Example]]:
    """Batches of chats of about one length, so that little is padding."""
    examples = [chats.example(rng.choice(turns), rng.choice(words)) for _ in range(200)]
    batches: list[list[Example]] = [[]]
    for example in sorted(examples, key=lambda example: len(example.tokens)):
        if len(example.tokens) * len(batches[-1]) > BATCH_TOKENS:
            batches.append([])
        batches[-1].append(example)
    return rng.sample(batches, len(batches))


@contextmanager
def _rounding_noise(matrices: Sequence[torch.Tensor], strength: float) -> Iterator[None]:
    """Disturb the weights about as much as 4-bit rounding does, so that the model comes to tolerate it."""
    saved = [matrix.data for matrix in matrices]
    for matrix, data in zip(matrices, saved, strict=True):
        step = (data.amax(-1, keepdim=True) - data.amin(-1, keepdim=True)) * (strength / 15)
        matrix.data = data + (torch.rand_like(data) - 0.5) * step
    yield
    for matrix, data in zip(matrices, saved, strict=True):
        matrix.data = data


def _index_loss(
    indexer: nn.Module, inputs: dict, positions: torch.Tensor, landmarks: torch.Tensor
) -> torch.Tensor:
    """No gradient passes through a selection, so it is taught apart: the nearest turns and pictures first."""
    x = inputs["hidden_states"].detach()
    q, k = (
        norm(project(x).unflatten(-1, (-1, indexer.head_dim))).transpose(1, 2)
        for norm, project in ((indexer.q_norm, indexer.q_proj), (indexer.k_norm, indexer.k_proj))
    )
    q, k = apply_rotary_pos_emb(q, k, *inputs["position_embeddings"])
    rows = torch.randperm(x.shape[1])[:32]
    future = (positions[:, None, :] > positions[:, rows, None])[:, None]
    later_landmarks = landmarks.cumsum(1)[:, rows, None] - landmarks.cumsum(1)[:, None, :]
    target = (
        (8 * landmarks[:, None, :] - 0.25 * later_landmarks)[:, None].masked_fill(future, -1e4).softmax(-1)
    )
    scores = (q[:, :, rows] @ k.mT / 4).masked_fill(future, -1e4)
    return -(target * scores.log_softmax(-1)).sum(-1).mean()


def train_language(
    model: MiniMaxM3SparseForConditionalGeneration, chats: Chats, rng: random.Random, steps: int
) -> None:
    text, config = model.model.language_model, model.config
    trained = nn.ModuleDict({"text": text, "head": model.lm_head})
    matrices = [
        value for name, value in trained.named_parameters() if value.ndim > 1 and "gate.weight" not in name
    ]
    for matrix in matrices:
        nn.init.normal_(matrix, std=1.0 if matrix is text.embed_tokens.weight else 0.06)
    optimizer = Optimizer(trained.named_parameters(), steps, 5e-3)
    inputs: dict[nn.Module, dict] = {}
    hooks = [
        layer.self_attn.register_forward_pre_hook(
            lambda module, _, kwargs: inputs.update({module: kwargs}), with_kwargs=True
        )
        for layer in text.layers
    ]
    landmark_ids = torch.tensor(chats.tokenizer.convert_tokens_to_ids([TURN, IMAGE_START, IMAGE_END]))
    batches: list[list[Example]] = []
    history = []
    for step in range(steps):
        if not batches:
            early = step < 0.15 * steps
            batches = _batches(
                chats, rng, [1] if early else [1, 1, 2, 2, 3, 4], [3] if early else [4, 8, 8, 20, 60]
            )
        batch = batches.pop()
        tokens, positions, written = (
            pad_sequence(
                [torch.from_numpy(example[field]) for example in batch], batch_first=True, padding_value=pad
            )
            for field, pad in enumerate([0, config.text_config.max_position_embeddings, 0])
        )
        with _rounding_noise(matrices, 1.2 if step > 0.4 * steps else 0):
            x = text.embed_tokens(tokens)
            if features := [part for example in batch for part in example.features]:
                seen = torch.cat(features)
                slots = (tokens == config.image_token_id) | (tokens == config.video_token_id)
                x = x.masked_scatter(slots[..., None], seen + 0.1 * torch.randn_like(seen))
            # Padding comes last, where nothing attends to it.
            # The mask only stops gaps in the positions being read as new sequences.
            states = text(
                inputs_embeds=x,
                position_ids=positions,
                attention_mask=torch.ones_like(tokens),
                use_cache=False,
            ).last_hidden_state
            logits, wanted = model.lm_head(states[:, :-1][written[:, 1:]]), tokens[written]
            loss = cross_entropy(logits, wanted)
            landmarks = torch.isin(tokens, landmark_ids).float()
            for attention, kwargs in inputs.items():
                loss = loss + 0.05 * _index_loss(attention.indexer, kwargs, positions, landmarks)
            loss.backward()
        optimizer.step()
        wrong = torch.zeros_like(written).masked_scatter(written, logits.argmax(1) != wanted)
        history.append(1 - wrong.any(1).float().mean().item())
        if step % 100 == 99:
            print(
                f"language {step + 1}: chats {np.mean(history[-100:]):.3f}, {time.process_time():.0f} s",
                flush=True,
            )
    for hook in hooks:
        hook.remove()
