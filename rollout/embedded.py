"""The engine that runs in the rollout actor: transformers' model on our kernels."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from policy.adapter import Adapter
from policy.adapter_files import read_adapter
from policy.base import Base
from policy.devices import precision_of
from policy.errors import CheckFailed
from policy.messages import Ids
from policy.model import attach_adapter, load_model
from policy.prepare import prepare_base
from policy.seeds import SEED_LIMIT, derive_seed
from policy.settings import ModelSettings
from rollout.engine import Reply, Request, Sampling

_MAX_BATCH = 256


class EmbeddedEngine:
    """Holds one adapter version at a time."""

    def __init__(self, settings: ModelSettings) -> None:
        base, precision = Base(prepare_base(settings)), precision_of(settings.dtype, "cpu")
        self.adapter = Adapter.of(base, settings, precision.adapter)
        self.model = load_model(base, precision.activations)
        attach_adapter(self.model, self.adapter)
        self._loaded: str | None = None

    def load_adapter(self, name: str, shards: Iterable[bytes]) -> str:
        self.adapter.load_shards(shards, f"adapter {name}")
        self._loaded = name
        return self.adapter.checksum()

    def load_stored(self, folder: Path) -> None:
        self.adapter.load(read_adapter(folder), f"adapter {folder}")
        self._loaded = str(folder)

    @torch.inference_mode()
    def score(self, ids: Ids, adapter: str | None) -> list[float]:
        tokens = torch.tensor(ids)
        with self._using(adapter):
            logits = self.model(tokens[None], use_cache=False).logits[0, :-1]
        return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling, adapter: str | None) -> list[Reply]:
        with self._using(adapter):
            batches = (requests[start : start + _MAX_BATCH] for start in range(0, len(requests), _MAX_BATCH))
            return [reply for batch in batches for reply in self._decode(batch, sampling)]

    def _using(self, adapter: str | None) -> AbstractContextManager[None]:
        if adapter is None:
            return self.adapter.disabled()
        if adapter != self._loaded:
            raise CheckFailed(f"the engine was asked for adapter {adapter}, but holds {self._loaded}")
        return nullcontext()

    def _decode(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        # Equal prompts are computed once. `rows` says which row of the model's batch each live request reads.
        prompts: dict[Ids, int] = {}
        rows = torch.tensor([prompts.setdefault(request.prompt, len(prompts)) for request in requests])
        width = max(map(len, prompts))
        tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts])
        mask = (torch.arange(width, 0, -1) <= torch.tensor([len(prompt) for prompt in prompts])[:, None]).long()
        cache: Any = None

        live = list(range(len(requests)))
        sampled: list[list[tuple[int, float]]] = [[] for _ in requests]
        for length in range(1, sampling.max_tokens + 1):
            output = self.model(
                tokens,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
                cache=cache,
                use_cache=sampling.max_tokens > 1,
                logits_to_keep=1,
            )
            uniforms = [derive_seed(requests[index].seed, length) / SEED_LIMIT for index in live]
            ids, logprobs = _sample(output.logits[:, -1].double() / sampling.temperature, rows, uniforms)
            for index, token, logprob in zip(live, ids, logprobs, strict=True):
                sampled[index].append((token, logprob))

            going_on = [i for i, token in enumerate(ids) if token not in sampling.stop_ids]
            if not going_on or length == sampling.max_tokens:
                break
            cache, kept = output.cache, rows[going_on]
            if length == 1 or len(going_on) < len(live):  # Fork the shared prompts, or drop what has ended.
                cache.batch_select_indices(kept)
            live, rows = [live[i] for i in going_on], torch.arange(len(going_on))
            tokens, mask = torch.tensor([[ids[i]] for i in going_on]), F.pad(mask[kept], (0, 1), value=1)

        return [
            Reply(tuple(t for t, _ in pairs), tuple(p for _, p in pairs), pairs[-1][0] not in sampling.stop_ids)
            for pairs in sampled
        ]


def _sample(logits: Tensor, rows: Tensor, uniforms: list[float]) -> tuple[list[int], list[float]]:
    """Invert the distribution of each of `rows` at its own uniform number, so that no random state is shared."""
    logprobs = logits.log_softmax(-1)
    if logprobs.isnan().any():
        raise CheckFailed("the engine's logits are not finite: resume from an earlier checkpoint with a lower lr")
    cumulative = logprobs.exp().cumsum(-1)[rows]
    thresholds = torch.tensor(uniforms, dtype=torch.float64)[:, None] * cumulative[:, -1:]
    ids = torch.searchsorted(cumulative, thresholds, right=True)[:, 0].clamp(max=logits.shape[1] - 1)
    return ids.tolist(), logprobs[rows, ids].tolist()
