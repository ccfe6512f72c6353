"""What an engine holds on each of its GPUs."""

import math
from dataclasses import dataclass, replace

from policy.cuts import shape_of
from policy.settings import TARGETS, AdapterSpec
from rl.memory.activations import Pass, head_dim, layer_shapes
from rl.memory.machine import GB
from rl.memory.outline import Outline
from rl.memory.ranks import CUDA_BYTES, allowance
from rollout.settings import RolloutSettings
from rollout.sglang import flags
from trainer.layout import Layout

# The embedded engine's. Its module imports torch, so a test keeps the two in step.
MAX_BATCH, MAX_PREFILL_TOKENS = 256, 32_768
_SGLANG_PROCESS_BYTES = 12 * GB // 10  # On a CPU: its HTTP server, and the processes that are forked from it.
_SGLANG_NCCL_BYTES = 4 * GB  # With several GPUs. A guess.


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
    """One replica, which plays `episodes` at once."""

    def __init__(self, outline: Outline, settings: RolloutSettings, episodes: int) -> None:
        self._outline, self._settings, self._layers = outline, settings, layer_shapes(outline)
        self._is_sglang = settings.engine == "sglang"
        self._batch = min(episodes, settings.sglang.concurrency if self._is_sglang else MAX_BATCH)
        self._gpus = settings.gpus if outline.on_gpu else 1
        self._layout = Layout(self._gpus, tp=self._gpus, etp=self._gpus)
        share = outline.model.share(self._layout, self._gpus - 1)
        is_decoded = self._is_sglang and not outline.on_gpu  # The CPU server has no 4-bit kernel.
        loaded = replace(outline, model=replace(outline.model, expert_format="none")) if is_decoded else outline
        self._base = loaded.base_bytes(share)
        held = replace(outline, adapter=_slot_of(outline.adapter)) if self._is_sglang else outline
        self._factors = sum(math.prod(shape_of(cut)) for cut in held.factors(share).values())

    def memory(self, tokens: int, cache_tokens: int | None = None) -> EngineMemory:
        """SGLang queues what its cache has no room for, so without `cache_tokens` it is given one episode's."""
        return self._sglang(tokens, cache_tokens) if self._is_sglang else self._embedded(tokens)

    def resting_bytes(self, tokens: int) -> int:
        """On a GPU, while the trainer has its turn. SGLang keeps its graphs, and the memory of its last pass."""
        memory = self.memory(tokens, cache_tokens=0)
        return memory.total_bytes if self._is_sglang else memory.base_bytes + memory.adapter_bytes + CUDA_BYTES

    def cache_tokens_in(self, room: int, tokens: int) -> int:
        """SGLang's cache in `room` bytes: enough for one episode, and no more than all those in flight can fill."""
        least, pages = flags.least_cache_tokens(tokens), room // (self._token_bytes() * flags.PAGE_TOKENS)
        return max(least, min(pages * flags.PAGE_TOKENS, least * self._settings.sglang.concurrency))

    def _embedded(self, tokens: int) -> EngineMemory:
        outline, max_tokens = self._outline, self._settings.max_tokens
        prefill = min(self._batch * tokens, max(MAX_PREFILL_TOKENS, tokens))
        cached = min(self._batch * tokens, prefill + self._batch * max_tokens)
        cache = (cached * self._token_bytes() + self._up_projection_bytes()) * (max_tokens > 1)
        adapter = self._factors * outline.factor_size
        sync = 0 if outline.on_gpu else adapter  # A version arrives in the host's memory.
        selections, layer, logits = self._pass(prefill)
        extra = allowance(outline.on_gpu, selections + max(layer, logits))
        return EngineMemory(self._base, adapter, cache, selections, layer, logits, sync, extra)

    def _sglang(self, tokens: int, cache_tokens: int | None) -> EngineMemory:
        outline = self._outline
        selections, layer, logits = self._pass(min(self._batch * tokens, flags.PREFILL_TOKENS))
        at_work, slots = selections + max(layer, logits), flags.LORA_SLOTS
        if outline.on_gpu:
            cached = flags.least_cache_tokens(tokens) if cache_tokens is None else cache_tokens
            nccl = _SGLANG_NCCL_BYTES * (self._gpus > 1)
            extra = max(allowance(True, at_work) + nccl, CUDA_BYTES + self._sglang_reserve() - at_work)
        else:
            cached, extra = flags.cpu_cache_tokens(tokens), _SGLANG_PROCESS_BYTES
            slots += flags.LORA_SLOTS - 1  # It also keeps each version as it was read.
        adapter = slots * self._factors * outline.activation_size
        return EngineMemory(self._base, adapter, cached * self._token_bytes(), selections, layer, logits, 0, extra)

    def _sglang_reserve(self) -> int:
        """What SGLang itself sets aside for a pass, CUDA graphs and parallelism, by its rule of thumb."""
        graphs = 2 * self._settings.sglang.concurrency + 1536
        return max(int(512 + 1.5 * flags.PREFILL_TOKENS + 128 * self._gpus + graphs), 10 * 1024) * 2**20

    def _pass(self, tokens: int) -> tuple[int, int, int]:
        """The selections, the fullest layer and the logits."""
        one = Pass(self._outline, self._layout, tokens)
        selections = 2 * max(map(one.selection, self._layers))  # The next is made while the last is alive.
        logits = self._batch * self._outline.model.config.vocab_size * 8 * 4  # Sampling holds four fp64 copies.
        return selections, max(map(one.inference_peak, set(self._layers))), logits

    def _up_projection_bytes(self) -> int:
        """The embedded engine keeps each `kv_b_proj`, merged with its LoRA, while it decodes."""
        shapes = [shape for name, shape in self._outline.model.shapes.items() if name.endswith("kv_b_proj.weight")]
        return sum(map(math.prod, shapes)) * self._outline.activation_size

    def _token_bytes(self) -> int:
        """In the cache, over all layers. A latent cache has no heads, so every GPU holds all of it."""
        config, layers, size = self._outline.model.config, self._layers, self._outline.activation_size
        if not hasattr(config, "kv_lora_rank"):
            return len(layers) * 2 * math.ceil(config.num_key_value_heads / self._gpus) * head_dim(self._outline) * size
        in_fp8 = self._is_sglang and self._outline.on_gpu  # With one fp32 scale.
        index_key = config.index_head_dim + 4 if in_fp8 else config.index_head_dim * size
        indexers = sum(shape.has_indexer for shape in layers)
        return len(layers) * (config.kv_lora_rank + config.qk_rope_head_dim) * size + indexers * index_key


def _slot_of(spec: AdapterSpec) -> AdapterSpec:
    """What one of SGLang's slots has room for: one rank, two As for gate and up, and every kind of MLP or none."""
    asked = spec.settings.targets
    mlps = () if asked == ("attention",) else ("mlp", "shared_experts", "experts")
    targets = tuple(target for target in TARGETS if target in (*asked, *mlps))
    experts = spec.settings.experts if "experts" in asked else "per_expert"
    settings = spec.settings.model_copy(update={"rank": flags.lora_rank(spec), "targets": targets, "experts": experts})
    return AdapterSpec(settings, shares_gate_up_a=False)
