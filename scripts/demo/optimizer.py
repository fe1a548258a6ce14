"""Muon for the layers' matrices and Adam for the rest: it needs far fewer steps than Adam alone."""

from collections.abc import Iterable

import torch

_WARMUP_STEPS = 40


class Optimizer:
    def __init__(self, named: Iterable[tuple[str, torch.nn.Parameter]], steps: int, rate: float) -> None:
        self.parameters, matrices, rest = [], [], []
        for name, parameter in named:
            self.parameters.append(parameter)
            hidden = parameter.ndim == 2 and min(parameter.shape) >= 32
            (matrices if hidden and not ("embed_tokens" in name or "head" in name) else rest).append(
                parameter
            )
        self.optimizers = [
            torch.optim.Muon(matrices, rate, weight_decay=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
        ]
        self.schedules = [
            torch.optim.lr_scheduler.LambdaLR(
                optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1, 1.5 * (1 - step / steps))
            )
            for optimizer in self.optimizers
        ]

    def step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
