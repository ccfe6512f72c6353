"""Losses. Each is a pure function of named tensors, with an entry for each token that carries a loss.

The driver hands a loss to the trainer, so this module uses only tensors' methods, and imports no torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0
DUAL_CLIP = 10.0
SAPO_TEMPERATURES = 1.0, 1.05  # For positive advantages, and for the others.


@dataclass(frozen=True)
class Tokens:
    """A micro-batch's targets, or for an `OverEpisodes` a whole minibatch's. Each field is `[targets]`."""

    logprobs: Tensor
    """With gradient."""
    entropies: Tensor
    """With gradient only if that was asked for."""
    old_logprobs: Tensor
    """The trainer's own, from before the step's first update."""
    engine_logprobs: Tensor
    """At which the tokens were sampled. They are 0 for written text."""
    reference_logprobs: Tensor
    """Under the policy as DAPO began, if `dapo.kl` is above 0. Otherwise they are `logprobs`, without gradient."""
    teacher_logprobs: Tensor
    """Under `dapo.teacher`. With none, they are `logprobs`, without gradient."""
    advantages: Tensor
    episode: Tensor
    """Each token's, numbered from 0 within the minibatch."""
    episode_tokens: Tensor
    """How many targets that episode has, in all its turns and branches."""
    mean_episode_tokens: Tensor
    """The mean of that over the minibatch's episodes."""


Loss = Callable[[Tokens], dict[str, "Tensor"]]
"""Returns a value for each token under `loss`, whose mean is minimized, and under the name of each other metric."""


@dataclass(frozen=True)
class OverEpisodes:
    """A loss in which a token's value depends on other tokens. It costs one more forward pass, and runs on the CPU."""

    loss: Loss

    def __call__(self, tokens: Tokens) -> dict[str, Tensor]:
        return self.loss(tokens)


def cross_entropy(tokens: Tokens) -> dict[str, Tensor]:
    return {"loss": -tokens.logprobs}


def clipped_ratio(tokens: Tokens, low: float, high: float) -> dict[str, Tensor]:
    """PPO's, as in GRPO and Dr. GRPO."""
    return _clipped(_log_ratio(tokens).exp(), tokens.advantages, low, high)


def dapo(tokens: Tokens, low: float, high: float) -> dict[str, Tensor]:
    found, advantages = clipped_ratio(tokens, low, high), tokens.advantages
    return found | {"loss": found["loss"].minimum(-advantages * DUAL_CLIP).where(advantages < 0, found["loss"])}


def gspo(tokens: Tokens, low: float, high: float) -> dict[str, Tensor]:
    """Every token has its episode's ratio: the geometric mean of its tokens'."""
    return _clipped(_episode_ratio(tokens), tokens.advantages, low, high)


def gspo_token(tokens: Tokens, low: float, high: float) -> dict[str, Tensor]:
    """GSPO's ratio, with each token's own gradient. Plain GSPO would average an episode's advantages."""
    own = (tokens.logprobs - tokens.logprobs.detach()).exp()
    return _clipped(_episode_ratio(tokens).detach() * own, tokens.advantages, low, high)


def cispo(tokens: Tokens, low: float, high: float) -> dict[str, Tensor]:
    """The ratio is only a weight, so a clipped token still has a gradient."""
    ratio = _log_ratio(tokens).exp().detach()
    weight = ratio.clamp(1 - low, 1 + high)
    return {"loss": -weight * tokens.advantages * tokens.logprobs, "pg_clipfrac": weight != ratio}


def sapo(tokens: Tokens) -> dict[str, Tensor]:
    """A sigmoid in place of the clip."""
    advantages, (positive, other) = tokens.advantages, SAPO_TEMPERATURES
    temperature = advantages.new_full(advantages.shape, positive).where(advantages > 0, other)
    return {"loss": -4 / temperature * (temperature * (_log_ratio(tokens).exp() - 1)).sigmoid() * advantages}


@dataclass(frozen=True)
class Importance:
    """A weight that corrects for the engine, which differs from the trainer by rounding, or by a version."""

    low: float
    high: float
    masks: bool
    """Whether a weight outside the range becomes 0, and not the nearest end."""


@dataclass(frozen=True)
class PolicyLoss:
    """A surrogate, with its correction, its normalization and the terms that any surrogate may have beside it."""

    surrogate: Loss
    importance: Importance | None = None
    over: Literal["tokens", "episodes"] | int = "tokens"
    """What counts equally in the mean. With a number, an episode's sum is divided by that, and not by its length."""
    kl: float = 0.0
    entropy: float = 0.0

    def __call__(self, tokens: Tokens) -> dict[str, Tensor]:
        found = self.surrogate(tokens) | {"entropy": tokens.entropies}
        loss = found["loss"]
        if bounds := self.importance:
            exact = (tokens.old_logprobs - tokens.engine_logprobs).exp()
            weight = exact.clamp(bounds.low, bounds.high)
            found["importance_clipfrac"] = is_outside = weight != exact
            loss = (weight * ~is_outside if bounds.masks else weight) * loss
        if self.kl:
            fall = (tokens.reference_logprobs - tokens.logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
            found["kl"] = fall.expm1() - fall
            loss = loss + self.kl * found["kl"]
        if self.over != "tokens":
            loss = loss * tokens.mean_episode_tokens / (tokens.episode_tokens if self.over == "episodes" else self.over)
        return found | {"loss": loss - self.entropy * tokens.entropies if self.entropy else loss}


@dataclass(frozen=True)
class Distilled:
    """On-policy distillation: `loss`, with a higher advantage for a token that the teacher likes better."""

    loss: Loss
    weight: float
    reward_weight: float

    def __call__(self, tokens: Tokens) -> dict[str, Tensor]:
        divergence = (tokens.old_logprobs - tokens.teacher_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        advantages = self.reward_weight * tokens.advantages - self.weight * divergence
        return self.loss(replace(tokens, advantages=advantages)) | {"teacher_kl": divergence}


def _log_ratio(tokens: Tokens) -> Tensor:
    return (tokens.logprobs - tokens.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def _episode_ratio(tokens: Tokens) -> Tensor:
    shares = _log_ratio(tokens) / tokens.episode_tokens
    return shares.new_zeros(len(shares)).index_add(0, tokens.episode, shares)[tokens.episode].exp()


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> dict[str, Tensor]:
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return {"loss": clipped.where(clipped > plain, plain), "pg_clipfrac": clipped > plain}
