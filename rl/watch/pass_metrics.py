"""From the trainer's passes to a step's metrics."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from nibble.core.messages import Sample
from nibble.trainer.interface import PassResult

GAP = "train/train_rollout_logprob_abs_diff"


def update_metrics(results: Sequence[PassResult], grad_norms: Sequence[float], lr: float) -> dict[str, float]:
    """What the loss returned is averaged over all the step's targets, and the gradient's norm over its updates."""
    if not results:
        return {"train/lr": lr, "train/loss": 0.0, "train/grad_norm": 0.0}
    weights = [len(result.logprobs) for result in results]
    means = {f"train/{name}": fmean([one.means[name] for one in results], weights) for name in results[0].means}
    return {"train/lr": lr, **means, "train/grad_norm": fmean(grad_norms)}


def engine_metrics(results: Sequence[PassResult], samples: Sequence[Sample]) -> dict[str, float]:
    """How far the trainer is from the engine that sampled. Together, `results` are of `samples`, in order."""
    sampled = np.array([logprob for sample in samples for logprob in sample.engine_logprobs], np.float32)
    metrics = {GAP: float(np.abs(np.concatenate([result.logprobs for result in results]) - sampled).mean())}
    if compared := sum(result.compared for result in results):
        metrics["train/routing_disagreement"] = sum(result.disagreements for result in results) / compared
    return metrics
