"""The embedding and the head. Tensor parallelism cuts both by id, and no pass holds logits for all of its rows."""

from collections.abc import Sequence

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nibble.policy.models.family import Logits
from nibble.trainer.batching import Pack
from nibble.trainer.parallel.tensor_parallel import all_tokens, summed_for_own_tokens

LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}
_LEFT_OUT = -1e9  # Finite, as a rank may hold none of a support, and its sums must not be NaN.


class EmbeddingShard(nn.Module):
    """Stands in for transformers' `embedding`, which holds this rank's rows, from the word `first` on."""

    def __init__(self, embedding: nn.Embedding, first: int) -> None:
        super().__init__()
        self.embedding, self._words = embedding, slice(first, first + len(embedding.weight))
        embedding.padding_idx = None  # It may be another rank's, and it concerns only a gradient.

    def forward(self, ids: Tensor) -> Tensor:
        """Of this rank's tokens."""
        own_ids, is_own = _localize(all_tokens(ids[..., None])[..., 0], self._words)
        return summed_for_own_tokens(self.embedding(own_ids) * is_own[..., None])


class VocabShard(nn.Module):
    """The head. `linear` holds this rank's `words`."""

    def __init__(self, linear: nn.Module, words: slice, to_logits: Logits) -> None:
        super().__init__()
        self.linear, self._words, self._to_logits = linear, words, to_logits

    def score(self, hidden: Tensor, pack: Pack, divisor: float, with_entropy: bool) -> Tensor:
        """From this rank's tokens to fp32 `[targets, 2]`: log-probability, and entropy, with a gradient if asked."""
        hidden = all_tokens(hidden).index_select(0, pack.rows)
        size = max(1, LOGITS_AT_ONCE[hidden.device.type] // (self._words.stop - self._words.start))
        starts = torch.arange(0, max(len(hidden), 1), size, device=hidden.device)
        bounds = [*torch.searchsorted(pack.target_rows, starts).tolist(), len(pack.target_rows)]
        is_alone = len(hidden) <= size or not torch.is_grad_enabled()
        parts = []
        for index, chunk in enumerate(hidden.split(size)):
            targets = slice(bounds[index], bounds[index + 1])
            rows, supports = pack.target_rows[targets] - index * size, pack.supports[targets]
            operands = chunk, rows, pack.target_ids[targets], supports, divisor, with_entropy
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

    def _summarize(
        self, hidden: Tensor, rows: Tensor, ids: Tensor, supports: Sequence[bytes], divisor: float, with_entropy: bool
    ) -> Tensor:
        """For each target, over this rank's words: the log of the sum, the entropy, and the target's logit."""
        logits = self._to_logits(self.linear(hidden).float()) / divisor
        own_ids, is_own = _localize(ids, self._words)
        picked = logits.flatten().index_select(0, rows * logits.shape[1] + own_ids) * is_own
        if supports:  # A row for each target, as two that share a prefix may have had other supports.
            own_ids, is_own = _localize(_padded(supports).to(rows.device).long(), self._words)
            logits = logits.flatten()[rows[:, None] * logits.shape[1] + own_ids].masked_fill(~is_own, _LEFT_OUT)
            rows = torch.arange(len(rows), device=rows.device)
        log_sum = logits.logsumexp(1)
        with torch.set_grad_enabled(with_entropy and torch.is_grad_enabled()):
            logprobs = logits - log_sum[:, None]
            entropy = -(logprobs.exp() * logprobs).sum(1)
        return torch.stack([log_sum.index_select(0, rows), entropy.index_select(0, rows), picked], dim=1)


def _padded(supports: Sequence[bytes]) -> Tensor:
    """`[targets, most]`, with -1. It is made for a chunk at a time, as one wide support widens every row."""
    ids = np.full((len(supports), max(map(len, supports)) // 4), -1, np.int32)
    for row, own in zip(ids, supports, strict=True):
        row[: len(own) // 4] = np.frombuffer(own, np.int32)
    return torch.from_numpy(ids)


def _localize(ids: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Each id's row among `words`, and whether it has one."""
    own_ids = (ids - words.start).clamp(0, words.stop - words.start - 1)
    return own_ids, own_ids == ids - words.start
