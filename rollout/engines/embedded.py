"""The engine that runs in the rollout actor: transformers' model on our kernels."""

import math
from collections import defaultdict
from collections.abc import Buffer, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibble.core.errors import CheckFailed
from nibble.core.messages import Ids, Sample
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prepare import prepare_base
from nibble.policy.devices import model_device, precision_of
from nibble.policy.kernels.cpu.products import steady
from nibble.policy.layers.cached import CachedPass, KeyStore, Span
from nibble.policy.layers.cpu_linear import use_cpu_linears, use_one_call_norms
from nibble.policy.layers.delta_nets import use_cached_states
from nibble.policy.layers.dense_attention import IN_PACK
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.layers.sequences import PackPass
from nibble.policy.layers.sparse_attention import working_bytes
from nibble.policy.lora.adapter import Adapter
from nibble.policy.matmul import checked_matmul, use_matmul
from nibble.policy.model import attach_adapter, load_model
from nibble.policy.settings import ModelSpec
from nibble.rollout.engines.interface import CACHE_GB, Pausable, Pause, Reply, Request, Sampling
from nibble.rollout.engines.running_batch import ROUTES, RunningBatch


class EmbeddedEngine:
    """An `Engine` for one thread, which holds one adapter version."""

    reads_back = True

    def __init__(self, settings: ModelSpec, cache_gb: float = CACHE_GB, longest: int = 0) -> None:
        """No prompt with its reply is longer than `longest`, unless that is 0."""
        self.device = model_device()
        base, precision = Base(prepare_base(settings)), precision_of(settings.dtype, self.device.type)
        matmul = checked_matmul(settings.matmul, base, precision.activations, self.device)
        self.is_bf16: bool = precision.activations == torch.bfloat16
        self.config = base.config
        self._to_logits = base.source.family.logits(base.config)
        self.adapter = Adapter.of(base, settings, precision.adapter)
        self.model = load_model(base, precision.activations, lambda name: self.device)
        self.model.config._attn_implementation = IN_PACK
        use_cached_states(self.model)
        use_matmul(self.model, matmul)
        self._uses_cpu_kernels = matmul.uses_cpu_kernels and not self.is_bf16
        if self._uses_cpu_kernels:
            use_cpu_linears(self.model)
            use_one_call_norms(self.model)
        attach_adapter(self.model, self.adapter)
        self._loaded: str | None = None
        self._batch: tuple[str | None, RunningBatch] | None = None
        self._mixers = {mixer.kind for mixer in base.anatomy.mixers}
        top_k = getattr(base.config, "index_topk", 0)
        self._unindexed_tokens = top_k if 0 < longest <= top_k else math.inf
        chosen: list[Tensor] = []
        self._chosen = chosen
        for module in self.model.modules():
            if isinstance(module, RoutedExperts):
                module.register_forward_pre_hook(lambda module, inputs: chosen.append(inputs[1]))
        self.cache_tokens = int(cache_gb * 1e9) // self._token_bytes()

    @torch.inference_mode()
    def _token_bytes(self) -> int:
        with self._using(None):
            self._logits(store := KeyStore(slots=1), [Span(np.zeros(1, np.int64), 1, {})], [0])
        return sum(tensor.nbytes for tensor in store.tensors.values())

    def load_adapter(self, name: str, shards: Iterable[Buffer]) -> str:
        self.forget()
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
        self.forget()
        self.adapter.load(self.adapter.read(folder), f"adapter {folder}")
        self._loaded = str(folder)

    def keep_only(self, name: str) -> None:
        """Each load has already replaced the version before it."""

    def abort(self) -> None:
        """A call runs to its end."""

    def forget(self) -> None:
        self._batch = None

    def release_cache(self) -> None:
        """torch would keep the freed blocks of its largest batch from a trainer on the same GPU."""
        self.forget()
        torch.cuda.empty_cache()

    def resume_cache(self) -> None:
        """It grows again as it is needed."""

    def close(self) -> None:
        """It owns no process and no file."""

    @torch.inference_mode()
    def score(self, ids: Ids, adapter: str | None, start: int = 1) -> list[float]:
        tokens = torch.tensor(ids, device=self.device)
        pack = PackPass(tokens.new_tensor([len(ids)]), tokens.new_tensor([-1]))
        with self._using(adapter):
            hidden = self._hidden(tokens, pack.layout.positions, pack)[start - 1 : -1]
            rows = max(1, working_bytes(self.device.type) // (3 * 4 * self.model.config.vocab_size))  # 3 fp32 copies
            return torch.cat(list(map(self._logprobs, hidden.split(rows), tokens[start:].split(rows)))).tolist()

    def reread(self, sample: Sample, adapter: str | None) -> Sample:
        scores = self.score(sample.ids, adapter, sample.targets[0])
        routes = self._routes()[:-1].cpu().numpy().tobytes() if sample.routes else b""
        return Sample(sample.ids, sample.targets, tuple(scores), routes=routes)

    def generate(self, requests: Sequence[Request], sampling: Sampling, adapter: str | None) -> list[Reply]:
        return Pausable(partial(self.advance, sampling=sampling, adapter=adapter))(requests)

    @torch.inference_mode()
    def advance(
        self, requests: Sequence[Request], sampling: Sampling, adapter: str | None, pause: Pause
    ) -> list[Reply | None]:
        try:
            with self._using(adapter), steady():
                if self._batch is None or self._batch[0] != adapter:
                    self._batch = adapter, RunningBatch(self._logits, "delta_net" in self._mixers, self.cache_tokens)
                return self._batch[1].advance(requests, sampling, pause)
        except BaseException:
            self.forget()
            raise

    def _using(self, adapter: str | None) -> AbstractContextManager[None]:
        if adapter is None:
            return self.adapter.scaled(0.0)
        if adapter != self._loaded:
            raise CheckFailed(f"the engine was asked for adapter {adapter}, but holds {self._loaded}")
        return nullcontext()

    def _logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self._to_logits(self.model.lm_head(hidden))
        return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]

    def _logits(self, store: KeyStore, spans: Sequence[Span], ids: list[int]) -> Tensor:
        if max(len(span.slots) for span in spans) > self._unindexed_tokens:
            raise CheckFailed("the engine got a longer sequence than it was made for: this is a bug in nibble")
        is_latent, is_indexed = "latent" in self._mixers, self._unindexed_tokens == math.inf
        pack = CachedPass(store, spans, self.device, is_latent, is_indexed, self._uses_cpu_kernels)
        hidden = self._hidden(tokens := torch.tensor(ids, device=self.device), pack.positions, pack, cache=pack)
        if self._chosen:
            store.write(ROUTES, pack.written, self._routes())
        if len(spans) < len(ids):
            hidden = hidden.index_select(0, tokens.new_tensor([span.new for span in spans]).cumsum(0) - 1)
        return self._to_logits(self.model.lm_head(hidden))

    def _hidden(self, ids: Tensor, positions: Tensor, pack: PackPass | CachedPass, cache: Any = None) -> Tensor:
        self._chosen.clear()
        return self.model.model(
            input_ids=ids[None],
            position_ids=positions[None],
            attention_mask=defaultdict(lambda: None),  # For any type of layer: attention reads the pack instead.
            cache=cache,
            use_cache=False,
            pack=pack,
        ).last_hidden_state[0]

    def _routes(self) -> Tensor:
        """Of the last pass. int16 has the same bits as uint16, for which torch lacks kernels."""
        return torch.stack(self._chosen, dim=1).to(torch.int16)
