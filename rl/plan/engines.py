"""What an engine holds on each of its GPUs."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from nibble.policy.cuts import Cut, shape_of
from nibble.policy.models.registry import family_of
from nibble.rl.plan.activations import Pass
from nibble.rl.plan.caches import Cache, cache_of
from nibble.rl.plan.layers import layer_shapes
from nibble.rl.plan.machine import GB
from nibble.rl.plan.mixers import ATTENTION_CHUNK_BYTES
from nibble.rl.plan.outline import Outline
from nibble.rl.plan.ranks import CUDA_BYTES, allowance
from nibble.rl.plan.served import as_served, served_share, tower_bytes
from nibble.rollout.engines.sglang import flags
from nibble.rollout.settings import RolloutSettings
from nibble.trainer.parallel.layout import Layout

# The embedded engine's. Its module imports torch, so a test keeps the two in step.
MAX_BATCH, MAX_PREFILL_TOKENS, LEAST_ENTRIES = 256, 8192, 8
_SGLANG_PROCESS_BYTES = 12 * GB // 10  # On a CPU: its HTTP server, and the processes that are forked from it.
_SGLANG_NCCL_BYTES = 4 * GB  # With several GPUs. A guess.
_SGLANG_WINDOW_SHARE = 0.8  # Beside layers with no window, its pool for those with one has this share of their tokens.


@dataclass(frozen=True)
class EngineMemory:
    base_bytes: int
    adapter_bytes: int
    kv_cache_bytes: int
    state_bytes: int
    selection_bytes: int
    layer_bytes: int
    logit_bytes: int
    sync_bytes: int
    allowance_bytes: int

    @property
    def total_bytes(self) -> int:
        caches = self.kv_cache_bytes + self.state_bytes
        in_a_pass = caches + self.selection_bytes + max(self.layer_bytes, self.logit_bytes)
        return self.base_bytes + self.adapter_bytes + max(in_a_pass, self.sync_bytes) + self.allowance_bytes


class EngineModel(ABC):
    """The memory of one replica, which plays `batch` episodes at once."""

    def __init__(self, outline: Outline, settings: RolloutSettings, batch: int, decodes: bool) -> None:
        self._outline, self._settings, self._batch, self._decodes = outline, settings, batch, decodes
        self._layers = layer_shapes(outline.model.anatomy)
        self._gpus = settings.gpus if outline.on_gpu else 1
        self._layout = Layout(self._gpus, tp=self._gpus, etp=self._gpus)
        self._base, factors = self._weights(outline.model.share(self._layout, self._gpus - 1))
        self._factors = sum(math.prod(shape_of(cut)) for cut in factors.values())
        index_dim = getattr(outline.model.config, "index_head_dim", 0)
        self._cache: Cache = cache_of(outline, self._layers, self._gpus, self._index_key_bytes(index_dim))

    @abstractmethod
    def memory(self, tokens: int, cache_tokens: int | None = None) -> EngineMemory: ...

    @abstractmethod
    def resting_bytes(self, tokens: int) -> int:
        """On a GPU, while the trainer has its turn."""

    def cache_tokens_in(self, room: int, tokens: int) -> int:
        """A pooled cache in `room` bytes: enough for one episode, and no more than all those in flight can fill."""
        least, pages = flags.least_cache_tokens(tokens), room // (max(self._token_bytes(), 1) * flags.PAGE_TOKENS)
        return max(least, min(pages * flags.PAGE_TOKENS, least * self._settings.concurrency))

    def _weights(self, share: dict[str, Cut]) -> tuple[int, dict[str, Cut]]:
        """The base's bytes, and one adapter's factors."""
        return self._outline.base_bytes(share), self._outline.factors(share)

    def _index_key_bytes(self, dim: int) -> int:
        return dim * self._outline.activation_size

    def _pass(self, tokens: int) -> tuple[int, int, int]:
        """The selections, the fullest layer and the logits."""
        one = Pass(self._outline, self._layout, tokens)
        selections = 2 * max(map(one.selection, self._layers))  # The next is made while the last is alive.
        logits = self._batch * self._outline.model.config.vocab_size * 8 * 4  # Sampling holds four fp64 copies.
        return selections, max(map(one.inference_peak, set(self._layers))), logits

    def _token_bytes(self) -> int:
        """In a pooled cache. Windows that SGLang ignores, and Gemma 3's on Hopper, hold as many tokens as the rest."""
        family = family_of(self._outline.model.config.model_type)
        is_split = self._cache.token and family.serving.obeys_windows and family.model_type != "gemma3_text"
        return self._cache.token + int(self._cache.window_token * (_SGLANG_WINDOW_SHARE if is_split else 1))


def engine_model(outline: Outline, settings: RolloutSettings, episodes: int, decodes: bool = True) -> EngineModel:
    """For a replica that is given `episodes` at once. A teacher only scores them."""
    model, most = {"growing": (_Growing, MAX_BATCH), "pooled": (_Pooled, settings.concurrency)}[settings.kind.memory]
    return model(outline, settings, min(episodes, most), decodes)


class _Growing(EngineModel):
    """As the embedded engine allocates."""

    def memory(self, tokens: int, cache_tokens: int | None = None) -> EngineMemory:
        outline, token = self._outline, max(self._cache.token + self._cache.window_token, 1)
        sequences = self._batch + max(self._batch, LEAST_ENTRIES) if self._decodes else 0  # Running, and kept.
        prompts = max(int(self._settings.cache_gb * GB) // token, tokens)
        cached = min(2 * sequences * tokens, prompts + self._batch * self._settings.max_tokens)  # It grows by doubling.
        cache, states = cached * token + self._up_projection_bytes() * self._decodes, sequences * self._cache.state
        adapter = self._factors * outline.factor_size
        sync = 0 if outline.on_gpu else adapter  # A version arrives in the host's memory.
        selections, layer, logits = self._pass(min(self._batch * tokens, max(MAX_PREFILL_TOKENS, tokens)))
        layer += self._reading_bytes(cached)
        extra = allowance(outline.on_gpu, selections + max(layer, logits))
        return EngineMemory(self._base, adapter, cache, states, selections, layer, logits, sync, extra)

    def resting_bytes(self, tokens: int) -> int:
        return self._base + self._factors * self._outline.factor_size + CUDA_BYTES

    def _reading_bytes(self, cached: int) -> int:
        """Dense attention gathers some keys at a time. If they are latent, transformers first expands them all."""
        mixers = [shape.mixer for shape in self._layers if shape.mixer.kind in ("attention", "latent")]
        expanded = [one.heads * (2 * one.key_dim + one.value_dim) for one in mixers if one.kind == "latent"]
        gathered = ATTENTION_CHUNK_BYTES[self._outline.on_gpu] * bool(mixers and cached)
        return gathered + cached * max(expanded, default=0) * self._outline.activation_size

    def _up_projection_bytes(self) -> int:
        """For sparse attention it keeps each `kv_b_proj`, merged with its LoRA, while it decodes."""
        if self._layers[0].mixer.kind != "sparse_latent":
            return 0
        shapes = [shape for name, shape in self._outline.model.shapes.items() if name.endswith("kv_b_proj.weight")]
        return sum(map(math.prod, shapes)) * self._outline.activation_size


class _Pooled(EngineModel):
    """As SGLang allocates."""

    def memory(self, tokens: int, cache_tokens: int | None = None) -> EngineMemory:
        """It queues what its cache has no room for, so without `cache_tokens` it is given one episode's."""
        outline = self._outline
        selections, layer, logits = self._pass(min(self._batch * tokens, flags.PREFILL_TOKENS))
        at_work, slots = selections + max(layer, logits), flags.LORA_SLOTS
        if outline.on_gpu:
            cached = flags.least_cache_tokens(tokens) if cache_tokens is None else cache_tokens
            nccl = _SGLANG_NCCL_BYTES * (self._gpus > 1)
            extra = max(allowance(True, at_work) + nccl, CUDA_BYTES + self._reserve() - at_work)
        else:
            cached, extra = flags.cpu_cache_tokens(tokens), _SGLANG_PROCESS_BYTES
            slots += flags.LORA_SLOTS - 1  # It also keeps each version as it was read.
        adapter = slots * self._factors * outline.activation_size
        # Colocated, it is given states for all its requests. Alone, it runs as many as it has room for.
        requests = self._settings.concurrency if self._settings.colocate else 1
        states = (flags.state_slots(requests, outline.on_gpu) + 1) * self._cache.state  # One more is for padding.
        cache = cached * self._token_bytes()
        return EngineMemory(self._base, adapter, cache, states, selections, layer, logits, 0, extra)

    def resting_bytes(self, tokens: int) -> int:
        memory = self.memory(tokens, cache_tokens=0)  # It keeps its graphs, and its last pass's memory.
        return memory.total_bytes - memory.state_bytes

    def _weights(self, share: dict[str, Cut]) -> tuple[int, dict[str, Cut]]:
        served = as_served(self._outline)
        share = served_share(served, share)
        return served.base_bytes(share) + tower_bytes(served), served.factors(share)

    def _index_key_bytes(self, dim: int) -> int:
        """On a GPU it is in FP8, with one fp32 scale."""
        return dim + 4 if self._outline.on_gpu else super()._index_key_bytes(dim)

    def _reserve(self) -> int:
        """What SGLang itself sets aside for a pass, CUDA graphs and parallelism, by its rule of thumb."""
        graphs = 2 * self._settings.concurrency + 1536
        return max(int(512 + 1.5 * flags.PREFILL_TOKENS + 128 * self._gpus + graphs), 10 * 1024) * 2**20
