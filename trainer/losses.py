"""The objectives of SFT and DAPO, token by token."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from policy.messages import Sample
from trainer.batching import Pack
from trainer.settings import DapoUpdateSettings

MAX_LOG_RATIO = 20.0
DUAL_CLIP = 10.0
MAX_IMPORTANCE_WEIGHT = 2.0

Objective = Callable[[Pack, Tensor], Tensor]
"""From a pack and its rows' log-probabilities, `[rows, vocabulary]`, to a value for each target."""


def target_logprobs(pack: Pack, logprobs: Tensor) -> Tensor:
    return logprobs.flatten().index_select(0, pack.target_rows * logprobs.shape[1] + pack.target_ids)


def cross_entropy(pack: Pack, logprobs: Tensor) -> Tensor:
    return -target_logprobs(pack, logprobs)


def dapo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    engine_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the ratio's clip cut off its gradient.

    `old_logprobs` are the trainer's own, from before the step's first update. The engine's differ from them by
    rounding, which a truncated importance weight corrects.
    """
    ratio = (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    loss = torch.where(clipped > plain, clipped, plain)
    loss = torch.where(advantages < 0, loss.minimum(-advantages * DUAL_CLIP), loss)
    weight = (old_logprobs - engine_logprobs).exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
    return weight * loss, clipped > plain


class DapoObjective:
    """The objective of one update. It counts what it sees, for the step's report."""

    def __init__(self, samples: Sequence[Sample], old_logprobs: Tensor, settings: DapoUpdateSettings) -> None:
        engine_logprobs = torch.tensor([logprob for sample in samples for logprob in sample.engine_logprobs])
        advantages = torch.tensor([sample.advantage for sample in samples for _ in sample.targets])
        self._per_target = torch.stack([old_logprobs, engine_logprobs, advantages])
        self._settings = settings
        self.total_gap = float((old_logprobs - engine_logprobs).abs().sum())
        self.clipped_tokens = 0

    def __call__(self, pack: Pack, logprobs: Tensor) -> Tensor:
        old, engine, advantages = self._per_target[:, pack.target_order]
        clips = self._settings.clip_low, self._settings.clip_high
        loss, is_clipped = dapo_loss(target_logprobs(pack, logprobs), old, engine, advantages, *clips)
        self.clipped_tokens += int(is_clipped.sum())
        if self._settings.entropy:
            entropy = -(logprobs.exp() * logprobs).sum(-1)
            loss = loss - self._settings.entropy * entropy.index_select(0, pack.target_rows)
        return loss
