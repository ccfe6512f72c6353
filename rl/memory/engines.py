"""What an engine holds on each of its GPUs."""

import math
from dataclasses import dataclass

from policy.cuts import shape_of
from rl.memory.activations import Pass, head_dim, layer_shapes
from rl.memory.outline import Outline
from rl.memory.ranks import allowance
from rollout.settings import RolloutSettings
from trainer.layout import Layout

# The embedded engine's. Its module imports torch, so a test keeps the two in step.
MAX_BATCH, MAX_PREFILL_TOKENS = 256, 32_768
_SGLANG_PREFILL_TOKENS = 16_384


@dataclass(frozen=True)
class EngineMemory:
    base_bytes: int
    adapter_bytes: int
    kv_cache_bytes: int
    selection_bytes: int
    layer_bytes: int
    logit_bytes: int
    sync_bytes: int
    allowance_bytes: int

    @property
    def total_bytes(self) -> int:
        in_a_pass = self.kv_cache_bytes + self.selection_bytes + max(self.layer_bytes, self.logit_bytes)
        return self.base_bytes + self.adapter_bytes + max(in_a_pass, self.sync_bytes) + self.allowance_bytes


class Engine:
    """One replica, which plays `episodes` at once. SGLang is taken to be tensor-parallel over all its GPUs."""

    def __init__(self, outline: Outline, settings: RolloutSettings, episodes: int) -> None:
        self._outline, self._settings, self._layers = outline, settings, layer_shapes(outline)
        self._batch = min(episodes, MAX_BATCH)
        self._layout = Layout(settings.gpus, tp=settings.gpus, etp=settings.gpus)
        share = outline.model.share(self._layout, settings.gpus - 1)
        self._base = outline.base_bytes(share)
        self._adapter = sum(math.prod(shape_of(cut)) for cut in outline.factors(share).values()) * outline.factor_size

    def memory(self, tokens: int) -> EngineMemory:
        outline, settings = self._outline, self._settings
        if settings.engine == "sglang":  # It queues what its cache has no room for, so it needs one episode's.
            prefill, cached, sync = min(self._batch * tokens, _SGLANG_PREFILL_TOKENS), tokens, self._adapter
        else:
            prefill = min(self._batch * tokens, max(MAX_PREFILL_TOKENS, tokens))
            cached = min(self._batch * tokens, prefill + self._batch * settings.max_tokens) * (settings.max_tokens > 1)
            sync = 0 if outline.on_gpu else self._adapter  # A version arrives in the host's memory.
        one = Pass(outline, self._layout, prefill)
        layer = max(map(one.inference_peak, set(self._layers)))
        selections = 2 * max(map(one.selection, self._layers))  # The next is made while the last is alive.
        logits = self._batch * outline.model.config.vocab_size * 8 * 4  # Sampling holds four fp64 copies.
        extra = allowance(outline.on_gpu, settings.gpus, selections + max(layer, logits))
        cache = cached * self._cache_width() * outline.activation_size
        return EngineMemory(self._base, self._adapter, cache, selections, layer, logits, sync, extra)

    def _cache_width(self) -> int:
        """Elements a token, over all layers. A latent cache has no heads, so every GPU holds all of it."""
        config, layers = self._outline.model.config, self._layers
        if hasattr(config, "kv_lora_rank"):
            indexers = sum(shape.has_indexer for shape in layers)
            return len(layers) * (config.kv_lora_rank + config.qk_rope_head_dim) + indexers * config.index_head_dim
        return len(layers) * 2 * math.ceil(config.num_key_value_heads / self._settings.gpus) * head_dim(self._outline)
