"""The embedded engine's choice of tokens."""

import torch
from torch import Tensor

from nibble.core.errors import Collapsed
from nibble.rollout.engines.interface import Sampling


def within_supports(logits: Tensor, sampling: Sampling) -> tuple[Tensor, list[bytes]]:
    """The logits with minus infinity for what top-p and top-k leave out, and the ids that each row keeps."""
    assert sampling.most_kept
    likeliest, ids = (logits.double() / sampling.temperature).softmax(-1).topk(min(sampling.most_kept, logits.shape[1]))
    is_cut = likeliest.cumsum(-1) - likeliest > sampling.top_p
    kept = torch.full_like(logits, -torch.inf).scatter_(1, ids, logits.gather(1, ids).masked_fill_(is_cut, -torch.inf))
    counts = (~is_cut).sum(1).tolist()
    return kept, [row[:count].tobytes() for row, count in zip(ids.int().cpu().numpy(), counts, strict=True)]


def sample(logits: Tensor, temperature: float, rows: Tensor, uniforms: list[float]) -> tuple[list[int], list[float]]:
    """Invert the distribution of each of `rows` at its own uniform number, so that no random state is shared."""
    weights = logits.to(torch.float64, copy=True).div_(temperature or 1.0)
    peaks = weights.amax(1, keepdim=True)
    cumulative = weights.sub_(peaks).exp_().cumsum_(1)  # In place, as fresh memory is slow to touch.
    totals = cumulative[rows, -1:]
    if totals.isnan().any():
        raise Collapsed("the engine's logits are not finite: lower the stage's lr")
    if temperature == 0:
        ids = logits.argmax(-1)[rows]
    else:
        own = cumulative if len(rows) == len(logits) and rows.diff().gt(0).all() else cumulative[rows]
        thresholds = cumulative.new_tensor(uniforms)[:, None] * totals
        ids = torch.searchsorted(own, thresholds, right=True)[:, 0].clamp(max=logits.shape[1] - 1)
    return ids.tolist(), (
        logits[rows, ids].double() / (temperature or 1.0) - (peaks[rows] + totals.log())[:, 0]
    ).tolist()
