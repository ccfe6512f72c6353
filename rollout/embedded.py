"""The engine that runs in the rollout actor: transformers' model on our kernels."""

from collections.abc import Buffer, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from policy.adapter import Adapter
from policy.adapter_files import read_adapter
from policy.base import Base
from policy.cpu_linear import use_cpu_linears
from policy.devices import model_device, precision_of
from policy.errors import CheckFailed, Collapsed
from policy.glm_attention import Decoding
from policy.matmul import checked_matmul, use_matmul
from policy.messages import Ids, Sample
from policy.model import attach_adapter, load_model
from policy.prepare import prepare_base
from policy.seeds import SEED_LIMIT, derive_seed
from policy.settings import ModelSettings
from policy.sparse_attention import working_bytes
from rollout.engine import Reply, Request, Sampling
from rollout.route_recorder import RouteRecorder

MAX_BATCH = 256
MAX_PREFILL_TOKENS = 32_768
"""A batch's requests times its longest prompt. A prompt that is longer still makes a batch of its own."""


class EmbeddedEngine:
    """Holds one adapter version at a time."""

    reads_back = True

    def __init__(self, settings: ModelSettings) -> None:
        self.device = model_device()
        base, precision = Base(prepare_base(settings)), precision_of(settings.dtype, self.device.type)
        matmul = checked_matmul(settings.matmul, base, precision.activations, self.device)
        self.is_bf16: bool = precision.activations == torch.bfloat16
        self.config = base.config
        self.adapter = Adapter.of(base, settings, precision.adapter)
        self.model = load_model(base, precision.activations, lambda name: self.device)
        use_matmul(self.model, matmul)
        if matmul.uses_cpu_kernels and not self.is_bf16:
            use_cpu_linears(self.model)
        attach_adapter(self.model, self.adapter)
        self._loaded: str | None = None

    def load_adapter(self, name: str, shards: Iterable[Buffer]) -> str:
        self.adapter.load_shards(shards, f"adapter {name}")
        self._check_is_attached(name)
        self._loaded = name
        return self.adapter.checksum()

    def _check_is_attached(self, name: str) -> None:
        attached, wrong = set(self.model.modules()), f"the model does not compute with adapter {name}"
        for module, lora in self.adapter.loras.items():
            if lora not in attached:
                raise CheckFailed(f"{wrong}: {module} has no LoRA")
            if lora.scale != (scale := self.adapter.scale_of(module)):
                raise CheckFailed(f"{wrong}: the scale of {module} is {lora.scale:g}, and should be {scale:g}")

    def load_stored(self, folder: Path) -> None:
        self.adapter.load(read_adapter(folder), f"adapter {folder}")
        self._loaded = str(folder)

    def keep_only(self, name: str) -> None:
        """Each load has already replaced the version before it."""

    def release_cache(self) -> None:
        """torch would keep the freed blocks of its largest batch from a trainer on the same GPU."""
        torch.cuda.empty_cache()

    def resume_cache(self) -> None:
        """Each batch allocates its own."""

    def close(self) -> None:
        """It owns no process and no file."""

    @torch.inference_mode()
    def score(self, ids: Ids, adapter: str | None, start: int = 1) -> list[float]:
        tokens = torch.tensor(ids, device=self.device)
        with self._using(adapter):
            hidden = self.model.model(tokens[None], use_cache=False).last_hidden_state[0, start - 1 : -1]
            rows = max(1, working_bytes(self.device.type) // (3 * 4 * self.model.config.vocab_size))  # 3 fp32 copies
            return torch.cat(list(map(self._logprobs, hidden.split(rows), tokens[start:].split(rows)))).tolist()

    def reread(self, sample: Sample, adapter: str | None) -> Sample:
        with RouteRecorder(self.model, [Request(sample.ids, 0, 0 if sample.routes else None)]) as recorder:
            scores = self.score(sample.ids, adapter, sample.targets[0])
            recorder.note_pass([0], torch.zeros(1, dtype=torch.long), len(sample.ids))
        return Sample(sample.ids, sample.targets, tuple(scores), routes=recorder.routes_of(0)[: len(sample.routes)])

    def _logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self.model.lm_head(hidden) / getattr(self.model.config, "logits_scaling", 1)  # Granite has one.
        return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling, adapter: str | None) -> list[Reply]:
        replies = []
        with self._using(adapter):
            for batch in _batches(requests):
                with RouteRecorder(self.model, batch) as recorder:
                    replies += self._decode(batch, sampling, recorder)
        return replies

    def _using(self, adapter: str | None) -> AbstractContextManager[None]:
        if adapter is None:
            return self.adapter.disabled()
        if adapter != self._loaded:
            raise CheckFailed(f"the engine was asked for adapter {adapter}, but holds {self._loaded}")
        return nullcontext()

    def _decode(self, requests: Sequence[Request], sampling: Sampling, recorder: RouteRecorder) -> list[Reply]:
        # Equal prompts are computed once. `rows` says which row of the model's batch each live request reads.
        prompts: dict[Ids, int] = {}
        rows = torch.tensor(
            [prompts.setdefault(request.prompt, len(prompts)) for request in requests], device=self.device
        )
        width = max(map(len, prompts))
        tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=self.device)
        lengths = tokens.new_tensor([len(prompt) for prompt in prompts])
        mask = (torch.arange(width, 0, -1, device=self.device) <= lengths[:, None]).long()
        cache: Any = None
        decoding = Decoding(width + sampling.max_tokens - 1)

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
                decoding=decoding,
            )
            recorder.note_pass(live, rows, tokens.shape[1])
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
            live, rows = [live[i] for i in going_on], torch.arange(len(going_on), device=self.device)
            tokens, mask = tokens.new_tensor([[ids[i]] for i in going_on]), F.pad(mask[kept], (0, 1), value=1)

        return [
            Reply(
                ids=tuple(token for token, _ in pairs),
                logprobs=tuple(logprob for _, logprob in pairs),
                truncated=pairs[-1][0] not in sampling.stop_ids,
                routes=recorder.routes_of(index),
            )
            for index, pairs in enumerate(sampled)
        ]


def _batches(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Equal prompts count each time, because decoding gives each its own copy of the cache."""
    batch: list[Request] = []
    width = 0
    for request in requests:
        width = max(width, len(request.prompt))
        if batch and (len(batch) == MAX_BATCH or (len(batch) + 1) * width > MAX_PREFILL_TOKENS):
            yield batch
            batch, width = [], len(request.prompt)
        batch.append(request)
    if batch:
        yield batch


def _sample(logits: Tensor, rows: Tensor, uniforms: list[float]) -> tuple[list[int], list[float]]:
    """Invert the distribution of each of `rows` at its own uniform number, so that no random state is shared."""
    logprobs = logits.log_softmax(-1)
    if logprobs.isnan().any():
        raise Collapsed("the engine's logits are not finite: lower the stage's lr")
    cumulative = logprobs.exp().cumsum(-1)[rows]
    thresholds = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    ids = torch.searchsorted(cumulative, thresholds, right=True)[:, 0].clamp(max=logits.shape[1] - 1)
    return ids.tolist(), logprobs[rows, ids].tolist()
