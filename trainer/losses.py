"""The objectives of SFT and DAPO, token by token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from policy.messages import Sample
from trainer.settings import DapoUpdateSettings

MAX_LOG_RATIO = 20.0
DUAL_CLIP = 10.0
MAX_IMPORTANCE_WEIGHT = 2.0


class Objective:
    """Cross-entropy, unless a subclass says otherwise."""

    needs_entropy = False
    sees_samples_first = True
    """Whether this is the step's first pass over its samples, in which their routes are compared with ours."""

    def __call__(self, targets: Tensor, logprobs: Tensor, entropies: Tensor) -> Tensor:
        """For the targets with these places in the batch, `[targets, 2]`: the loss, and 1 where a clip cut it."""
        return torch.stack([-logprobs, torch.zeros_like(logprobs)], dim=1)


CROSS_ENTROPY = Objective()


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


class DapoObjective(Objective):
    """The objective of one update. The step's first needs no `old_logprobs`, as they are the ones that it computes."""

    def __init__(self, samples: Sequence[Sample], old_logprobs: Tensor | None, settings: DapoUpdateSettings) -> None:
        engine_logprobs = torch.tensor([logprob for sample in samples for logprob in sample.engine_logprobs])
        advantages = torch.tensor([sample.advantage for sample in samples for _ in sample.targets])
        self._per_target = torch.stack([engine_logprobs, advantages, *([] if old_logprobs is None else [old_logprobs])])
        self._settings = settings
        self.needs_entropy, self.sees_samples_first = bool(settings.entropy), old_logprobs is None

    def __call__(self, targets: Tensor, logprobs: Tensor, entropies: Tensor) -> Tensor:
        engine, advantages, *old = self._per_target.to(targets.device)[:, targets]
        clips = self._settings.clip_low, self._settings.clip_high
        loss, is_clipped = dapo_loss(logprobs, old[0] if old else logprobs.detach(), engine, advantages, *clips)
        return torch.stack([loss - self._settings.entropy * entropies, is_clipped], dim=1)
