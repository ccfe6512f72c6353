"""What the trainer says about a step. Importing this loads no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepReport:
    lr: float
    loss: float
    grad_norm: float
    a_norm: float
    b_norm: float
    norms_by_kind: dict[str, tuple[float, float]]
    """A's and B's, for each LoRA target."""

    def metrics(self) -> dict[str, float]:
        return {
            "train/lr": self.lr,
            "train/loss": self.loss,
            "train/grad_norm": self.grad_norm,
            "adapter/a_norm": self.a_norm,
            "adapter/b_norm": self.b_norm,
            **{f"adapter/{kind}/a_norm": a for kind, (a, _) in self.norms_by_kind.items()},
            **{f"adapter/{kind}/b_norm": b for kind, (_, b) in self.norms_by_kind.items()},
        }


@dataclass(frozen=True)
class DapoReport(StepReport):
    clip_fraction: float
    logprob_gap: float | None
    """The mean distance between the trainer's and the engine's log-probabilities. None if nothing was trained on."""
    routing_disagreement: float | None = None
    """The share of (token, layer) pairs that the trainer would have routed otherwise. None without replay."""

    def metrics(self) -> dict[str, float]:
        measured = {
            "train/pg_clipfrac": self.clip_fraction,
            "train/train_rollout_logprob_abs_diff": self.logprob_gap,
            "train/routing_disagreement": self.routing_disagreement,
        }
        return super().metrics() | {name: value for name, value in measured.items() if value is not None}
