"""The recipe's `trainer` section, and the keys of `sft` and `dapo` that shape an update."""

import math
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from nibble.core.section import Section
from nibble.policy.settings import Quant
from nibble.trainer.parallel.layout import Layout


class TrainerSettings(Section):
    ranks: int = Field(default=1, ge=1, le=4096)
    """Trainer processes, each with a GPU if there are any. What the five sizes below leave over is data parallelism."""
    tp: int = Field(default=1, ge=1, le=64)
    """Tensor parallelism, with sequence parallelism."""
    cp: int = Field(default=1, ge=1, le=64)
    """Context parallelism: so many ranks share the tokens of each forward pass."""
    pp: int = Field(default=1, ge=1, le=64)
    """Pipeline stages. `ranks` must be a multiple of `tp` x `cp` x `pp`."""
    ep: int = Field(default=1, ge=1, le=1024)
    """Expert parallelism. `ranks` must be a multiple of `ep` x `etp` x `pp`."""
    etp: int = Field(default=1, ge=1, le=64)
    """Tensor parallelism within each routed expert."""
    token_budget: int = Field(default=8192, ge=1)
    """The tokens in one forward pass, which do not change the gradient.

    An episode is truncated before it could pass it. A longer SFT row, or first prompt, is an error.
    """
    recompute: bool | Literal["auto"] = "auto"
    """Keep only each layer's input, and compute the layer again in the backward pass.

    `auto` does so only for passes whose activations the plan has no room for. The gradient is the same.
    """
    restarts: int = Field(default=3, ge=0)
    """How often the trainer is restarted from the same checkpoint after a rank dies."""

    @property
    def layout(self) -> Layout:
        return Layout(self.ranks, self.tp, self.pp, self.ep, self.etp, self.cp)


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
    """AdamW's decay of the mean gradient."""
    beta2: float = Field(default=0.99, ge=0, lt=1)
    """AdamW's decay of the mean squared gradient."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's decoupled weight decay."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Larger gradients are scaled down to this norm."""

    def lr_at(self, step: int) -> float:
        """Steps count from 1. The first step after the warm-up has the full rate, and the last is above 0."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / max(self.steps - self.warmup_steps, 1)
        shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * shapes[self.schedule]


class TeacherSettings(Section):
    """On-policy distillation: the policy is drawn towards this one, on its own episodes."""

    adapter: str | None = Field(default=None, min_length=1)
    """nibble's or PEFT's adapter folder, of any rank. Without `base`, the trainer applies it to `model.base`."""
    base: str | None = Field(default=None, min_length=1)
    """Another model with the same tokenizer. It gets engines of its own, which the keys from `quant` on describe."""
    weight: float = Field(default=1.0, gt=0)
    """Of the teacher's log-probability minus the policy's, in a token's advantage."""
    reward_weight: float = Field(default=1.0, ge=0)
    """Of the reward's advantage. With 0 the reward is only logged."""
    quant: Quant = "auto"
    """As `model.quant`."""
    engine: Literal["embedded", "sglang"] | None = None
    """`embedded` or `sglang`. null is `rollout.engine`."""
    gpus: int = Field(default=1, ge=1, le=64)
    """Of each engine."""
    replicas: int = Field(default=1, ge=1, le=4096)
    """How many engines share the scoring."""
    flags: tuple[str, ...] = ()
    """Added to each SGLang server's command line."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # YAML reads a flag's value as a number.

    @model_validator(mode="after")
    def _names_a_teacher(self) -> Self:
        if not (self.adapter or self.base):
            raise ValueError("no teacher is named: set its adapter, its base, or both")
        for key in () if self.base else ("quant", "engine", "gpus", "replicas", "flags"):
            if getattr(self, key) != TeacherSettings.model_fields[key].default:
                raise ValueError(f"a teacher with no base of its own runs in the trainer: remove its {key}")
        return self


CLIPS = {"dapo": (0.2, 0.28), "grpo": (0.2, 0.2), "dr_grpo": (0.2, 0.2), "gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}
LOSSES = (*CLIPS, "sapo")
_LOWEST_UNMASKED = 0.5


class DapoUpdateSettings(StageSettings):
    lr: float = Field(default=1e-5, ge=0)
    """The peak learning rate."""
    loss: str = "dapo"
    """`dapo`, `grpo`, `dr_grpo`, `gspo`, `cispo`, `sapo`, or your own as `file.py:function`."""
    minibatches: int = Field(default=4, ge=1)
    """Optimizer updates in a step."""
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """The ratio is clipped to between 1 - clip_low and 1 + clip_high. Each loss has its own defaults."""
    clip_high: float = Field(default=0.28, ge=0)
    """Above `clip_low`, it lets unlikely tokens grow."""
    importance: Literal["truncate", "mask"] = "truncate"
    """What happens where the trainer's probability over the engine's is out of range: it is clamped, or it is 0."""
    importance_low: float = Field(default=0.0, ge=0, le=1)
    """The low end of that range. With `mask`, the default is 0.5."""
    importance_high: float = Field(default=2.0, ge=1)
    """Its high end."""
    mask_truncated: bool = False
    """Leave out of the loss any reply that a token limit cut off."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the KL divergence from the policy as DAPO began."""
    entropy: float = Field(default=0.0, ge=0)
    """The weight of the entropy bonus."""
    discount: float | None = Field(default=None, ge=0, le=1)
    """Credit each turn with the rewards from it on, each less by this factor. null credits the whole episode."""
    teacher: TeacherSettings | None = None

    @property
    def has_own_loss(self) -> bool:
        return self.loss not in LOSSES

    @property
    def implied_keys(self) -> set[str]:
        """Those whose defaults depend on `loss` or `importance`, and that have them."""
        plain = DapoUpdateSettings(loss=self.loss, importance=self.importance)
        return {key for key in ("clip_low", "clip_high", "importance_low") if getattr(self, key) == getattr(plain, key)}

    @field_validator("loss")
    @classmethod
    def _names_a_loss(cls, loss: str) -> str:
        if loss not in LOSSES and ":" not in loss:
            raise ValueError(f"use one of {', '.join(LOSSES)}, or name a function of yours as file.py:function")
        return loss

    @model_validator(mode="before")
    @classmethod
    def _has_the_defaults_of_its_loss(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        clips = dict(zip(("clip_low", "clip_high"), CLIPS.get(str(keys.get("loss")), ()), strict=False))
        return clips | ({"importance_low": _LOWEST_UNMASKED} if keys.get("importance") == "mask" else {}) | keys

    @model_validator(mode="after")
    def _sets_nothing_that_its_loss_ignores(self) -> Self:
        ignored = () if self.loss in CLIPS else ("clip_low", "clip_high")
        for key in (*ignored, *(("importance", "importance_low", "importance_high") if self.has_own_loss else ())):
            if getattr(self, key) != (default := DapoUpdateSettings.model_fields[key].default):
                raise ValueError(f"the loss {self.loss} does not read {key}: remove that key, or set it to {default}")
        return self
