"""What the trainer says about a step. Importing this loads no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepReport:
    lr: float
    loss: float
    grad_norm: float
    a_norm: float
    b_norm: float

    def metrics(self) -> dict[str, float]:
        return {
            "train/lr": self.lr,
            "train/loss": self.loss,
            "train/grad_norm": self.grad_norm,
            "adapter/a_norm": self.a_norm,
            "adapter/b_norm": self.b_norm,
        }


@dataclass(frozen=True)
class DapoReport(StepReport):
    clip_fraction: float
    logprob_gap: float | None
    """The mean distance between the trainer's and the engine's log-probabilities. None if nothing was trained on."""

    def metrics(self) -> dict[str, float]:
        gap = {} if self.logprob_gap is None else {"train/train_rollout_logprob_abs_diff": self.logprob_gap}
        return super().metrics() | {"train/pg_clipfrac": self.clip_fraction} | gap
