"""The embedding and the head. Tensor parallelism cuts both by word, and no pass holds logits for all of its rows."""

import itertools

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.batching import Pack

LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}


class Words(nn.Module):
    """This rank's rows of an embedding or a head."""

    def __init__(self, words: slice, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.first = words.start
        self.weight = nn.Parameter(torch.empty(words.stop - words.start, hidden_size, dtype=dtype))

    def embed(self, ids: Tensor) -> Tensor:
        """This rank's part of the sequence, `[tokens / tp, 1, hidden]`."""
        own_ids, is_own = self._localize(ids)
        partial = (F.embedding(own_ids, self.weight) * is_own[:, None])[:, None]
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(partial)

    def score(self, hidden: Tensor, pack: Pack, divisor: float, with_entropy: bool) -> Tensor:
        """From this rank's part of the sequence to fp32 `[targets, 2]`: log-probability, and entropy if asked for."""
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)[:, 0].index_select(0, pack.rows)
        size = max(1, LOGITS_AT_ONCE[hidden.device.type] // len(self.weight))
        starts = torch.arange(0, max(len(hidden), 1), size, device=hidden.device)
        bounds = [*torch.searchsorted(pack.target_rows, starts).tolist(), len(pack.target_rows)]
        parts = []
        for index, (chunk, (first, last)) in enumerate(
            zip(hidden.split(size), itertools.pairwise(bounds), strict=True)
        ):
            operands = (
                chunk,
                pack.target_rows[first:last] - index * size,
                pack.target_ids[first:last],
                divisor,
                with_entropy,
            )
            is_alone = len(hidden) <= size or not torch.is_grad_enabled()
            parts.append(
                self._summarize(*operands) if is_alone else checkpoint(self._summarize, *operands, use_reentrant=False)
            )

        own = torch.cat(parts)
        ranks = parallel_state.get_tensor_model_parallel_world_size() if len(own) else 1
        everyones = tensor_parallel.gather_from_tensor_model_parallel_region(own) if ranks > 1 else own
        log_sums, entropies, picked = everyones.unflatten(1, (ranks, 3)).unbind(2)  # Each [targets, ranks].
        log_sum = log_sums.logsumexp(1)
        log_shares = log_sums - log_sum[:, None]  # Of the probability, in each rank's words.
        return torch.stack([picked.sum(1) - log_sum, (log_shares.exp() * (entropies - log_shares)).sum(1)], dim=1)

    def _summarize(self, hidden: Tensor, rows: Tensor, ids: Tensor, divisor: float, with_entropy: bool) -> Tensor:
        """For each target, over this rank's words: the log of the sum, the entropy, and the target's logit."""
        logits = F.linear(hidden, self.weight).float() / divisor
        log_sum = logits.logsumexp(1)
        entropy = torch.zeros_like(log_sum)
        if with_entropy:
            logprobs = logits - log_sum[:, None]
            entropy = -(logprobs.exp() * logprobs).sum(1)
        own_ids, is_own = self._localize(ids)
        picked = logits.flatten().index_select(0, rows * len(self.weight) + own_ids) * is_own
        return torch.stack([log_sum.index_select(0, rows), entropy.index_select(0, rows), picked], dim=1)

    def _localize(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        own_ids = (ids - self.first).clamp(0, len(self.weight) - 1)
        return own_ids, own_ids == ids - self.first
