"""From a recipe's `dapo` section to its loss."""

from functools import partial
from typing import Any

from nibble.trainer import objectives
from nibble.trainer.objectives import Distilled, Importance, Loss, OverEpisodes, PolicyLoss
from nibble.trainer.settings import DapoUpdateSettings
from nibble.trainer.user_loss import UserLoss


def loss_of(dapo: DapoUpdateSettings, max_tokens: int) -> Loss:
    """`max_tokens` is the longest reply, which is Dr. GRPO's constant length."""
    loss = _policy_loss(dapo, max_tokens)
    if dapo.teacher:
        loss = Distilled(loss, dapo.teacher.weight, dapo.teacher.reward_weight)
    return OverEpisodes(loss) if dapo.has_own_loss or dapo.loss == "gspo" else loss


def _policy_loss(dapo: DapoUpdateSettings, max_tokens: int) -> Loss:
    if dapo.has_own_loss:
        return PolicyLoss(UserLoss(dapo.loss), kl=dapo.kl, entropy=dapo.entropy)
    importance = Importance(dapo.importance_low, dapo.importance_high, masks=dapo.importance == "mask")
    loss = partial(PolicyLoss, importance=importance, kl=dapo.kl, entropy=dapo.entropy)
    clips: dict[str, Any] = {"low": dapo.clip_low, "high": dapo.clip_high}
    gspo = objectives.gspo_token if dapo.teacher or dapo.discount is not None else objectives.gspo
    losses: dict[str, Loss] = {
        "dapo": loss(partial(objectives.dapo, **clips)),
        "grpo": loss(partial(objectives.clipped_ratio, **clips), over="episodes"),
        "dr_grpo": loss(partial(objectives.clipped_ratio, **clips), over=max_tokens),
        "gspo": loss(partial(gspo, **clips), over="episodes"),
        "cispo": loss(partial(objectives.cispo, **clips)),
        "sapo": loss(objectives.sapo, over="episodes"),
    }
    return losses[dapo.loss]
