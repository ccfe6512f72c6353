"""The recipe's `trainer` section, and the keys of `sft` and `dapo` that shape an update."""

import math
from typing import Literal

from pydantic import Field

from policy.settings import Section
from trainer.layout import Layout


class TrainerSettings(Section):
    ranks: int = Field(default=1, ge=1, le=4096)
    """Trainer processes, each with a GPU if there are any. What the four sizes below leave over is data parallelism."""
    tp: int = Field(default=1, ge=1, le=64)
    """Tensor parallelism, with sequence parallelism."""
    pp: int = Field(default=1, ge=1, le=64)
    """Pipeline stages. `ranks` must be a multiple of `tp` x `pp`."""
    ep: int = Field(default=1, ge=1, le=1024)
    """Expert parallelism. `ranks` must be a multiple of `ep` x `etp` x `pp`."""
    etp: int = Field(default=1, ge=1, le=64)
    """Tensor parallelism within each routed expert."""
    token_budget: int = Field(default=8192, ge=1)
    """The tokens in one forward pass, which do not change the gradient.

    An episode is truncated before it could pass it. A longer SFT row, or first prompt, is an error.
    """
    recompute: bool = True
    """Keep only each layer's input, and compute the layer again in the backward pass."""
    restarts: int = Field(default=3, ge=0)
    """How often the trainer is restarted from the same checkpoint after a rank dies."""

    @property
    def layout(self) -> Layout:
        return Layout(self.ranks, self.tp, self.pp, self.ep, self.etp)


class StageSettings(Section):
    steps: int = Field(default=100, ge=0)
    """0 skips the stage."""
    lr: float = Field(default=1e-4, ge=0)
    """The peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate goes on after the warm-up. The last two fall towards 0 at `steps`."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the rate rises to `lr`."""
    beta1: float = Field(default=0.9, ge=0, lt=1)
    """AdamW's."""
    beta2: float = Field(default=0.99, ge=0, lt=1)
    """AdamW's."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Larger gradients are scaled down to this norm."""

    def lr_at(self, step: int) -> float:
        """Steps count from 1. The first step after the warm-up has the full rate, and the last is above 0."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / max(self.steps - self.warmup_steps, 1)
        shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * shapes[self.schedule]


class DapoUpdateSettings(StageSettings):
    lr: float = Field(default=1e-5, ge=0)
    """The peak learning rate."""
    minibatches: int = Field(default=4, ge=1)
    """Optimizer updates in a step."""
    clip_low: float = Field(default=0.2, ge=0, lt=1)
    """The ratio is clipped to between 1 - clip_low and 1 + clip_high."""
    clip_high: float = Field(default=0.28, ge=0)
    """Above `clip_low`, it lets unlikely tokens grow."""
    entropy: float = Field(default=0.0, ge=0)
    """The weight of the entropy bonus."""
