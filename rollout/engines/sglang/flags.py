"""The command line and the environment of an SGLang server that plays for a run."""

import json
import math
import os
from pathlib import Path

import psutil

from nibble.core.files import cache_folder
from nibble.policy.base.description import Description
from nibble.policy.base.source import Source
from nibble.policy.models.family import Config
from nibble.policy.models.targets import target_of
from nibble.policy.settings import AdapterSpec, ModelChoice
from nibble.rollout.engines.sglang.formats import Served, served_of
from nibble.rollout.settings import RolloutSettings

LORA_SLOTS = 3
"""Two versions of the adapter, and the base, which takes a slot too."""
PREFILL_TOKENS = 4096
"""In one pass on a GPU. A turn adds few tokens to a cached prefix, so memory is better spent on the cache."""
PAGE_TOKENS = 64
"""The largest unit in which the KV cache is handed out, which is sparse attention's."""

# SGLang's weights and cache get at most this share of the memory that is free when it starts, so of what a colocated
# trainer leaves. The plan keeps more than the rest for a pass, so its size for the cache is the one that counts.
_PLANNED_FRACTION = 0.95
_UNPLANNED_FRACTION = 0.8  # The cache then fills the share, and the rest must hold a pass and the trainer's sync.
_CONTEXT_MARGIN = 6  # SGLang refuses a prompt that leaves less of its context than this.
_CPU_CACHE_TOKENS, _CPU_STATES = 32_768, 96
_STATES_A_REQUEST = 5  # Its own, and the copies from which a cached prefix goes on.
# SGLang kills itself after 300 s in a pass, and 600 s in its warm-up or in a collective, though any of them may be
# compiling kernels. A week for each leaves the decision to rollout.sglang.timeout and start_timeout.
_PATIENCE_SECONDS = 7 * 24 * 3600
_PLUGINS = "nibble_models,nibble_lora,nibble_readback,nibble_patience"
# How the names of the file systems begin on which SGLang, left alone, prefetches no weights.
_NETWORK = ("nfs", "fuse", "lustre", "gpfs", "beegfs", "wekafs", "ceph", "gluster", "cifs", "smb", "9p", "virtiofs")


def server_flags(
    base: Source,
    spec: AdapterSpec,
    model: ModelChoice,
    rollout: RolloutSettings,
    on_gpu: bool,
    tokens: int,
    cache_tokens: int | None = None,
) -> list[str]:
    """All but the address and the keys. `tokens` is the longest prompt plus reply."""
    served, mixers = served_of(base, model.quant), base.anatomy().mixers
    in_bf16 = model.dtype == "bf16" or (model.dtype == "auto" and on_gpu)
    flags = [
        *("--model-path", str(base.folder)),
        *("--dtype", "bfloat16" if in_bf16 else "float32"),
        *("--context-length", str(tokens + _CONTEXT_MARGIN)),
        *("--max-running-requests", str(rollout.sglang.concurrency)),
        *("--sampling-defaults", "openai"),  # Not the model's generation_config.json, which may ask for a top-p.
        *("--log-level", "warning"),  # At info, each request and each prefill writes a line.
        *("--grammar-backend", "none"),
        *("--watchdog-timeout", str(_PATIENCE_SECONDS)),
        *("--dist-timeout", str(_PATIENCE_SECONDS)),
        "--skip-tokenizer-init",  # It still stops at the request's ids and the configs', which are among those.
    ]
    if in_bf16 and on_gpu:  # Left alone, it is FP8 if the checkpoint asks, and for sparse attention on Blackwell.
        # For latent attention on Blackwell, SGLang knows only the short spelling.
        flags += ["--kv-cache-dtype", "bf16" if mixers[0].kind == "latent" else "bfloat16"]
    if mixers[0].kind == "latent":  # It passes the cached prefix through kv_b_proj, whose LoRA knows only new tokens.
        flags += ["--disable-chunked-prefix-cache"]
    if served.kind == "modelopt":
        is_mixed = base.scheme.described.get("quant_algo") == "MIXED_PRECISION"
        flags += ["--quantization", "modelopt_mixed" if is_mixed else "modelopt_fp4"]
    if "shared_experts" in base.targets:  # Fused, it would be one more routed expert, in their format and their LoRA.
        flags += ["--disable-shared-experts-fusion"]
    if overrides := config_overrides(base):
        flags += ["--json-model-override-args", json.dumps(overrides)]
    if any(mixer.window for mixer in mixers) and not base.family.serving.obeys_windows:
        flags += ["--disable-hybrid-swa-memory"]  # No episode is longer than the window, so all layers cache alike.
    if any(mixer.kind == "delta_net" for mixer in mixers):
        flags += ["--mamba-ssm-dtype", "float32"]  # As the trainer carries the state.
        if cache_tokens or not on_gpu:  # Otherwise SGLang divides the free memory between states and keys.
            flags += ["--max-mamba-cache-size", str(state_slots(rollout.sglang.concurrency, on_gpu))]
    if _is_on_network_storage(base.folder):  # The ranks share one read. From a local disk, its own default is faster.
        flags += ["--weight-loader-prefetch-checkpoints"]
    if rollout.routing_replay:
        flags += ["--enable-return-routed-experts"]
    if rollout.colocate:
        flags += ["--enable-memory-saver"]
    flags += _lora_flags(base, served, spec)
    flags += (
        _gpu_flags(served, rollout, cache_tokens) if on_gpu else _cpu_flags(cache_tokens or cpu_cache_tokens(tokens))
    )
    return [*flags, *rollout.sglang.flags]


def config_overrides(base: Description) -> Config:
    """What SGLang must find in config.json, and would not."""
    wanted = base.family.serving.overrides(base.anatomy().config)
    wrong = {key: value for key, value in wanted.items() if base.config.get(key) != value}
    if not base.has_tower:
        return wrong
    # It then loads no image processor, which for some is the repository's own code, and for most no tower either.
    outer = {"language_model_only": True} | base.family.serving.outer_overrides
    return outer | ({"text_config": wrong} if wrong else {})


def server_environment(on_gpu: bool) -> dict[str, str]:
    """To set over the inherited variables."""
    cache = os.environ.get("SGLANG_CACHE_DIR") or str(cache_folder().with_name("sglang"))
    everywhere = {
        # Compiled kernels. SGLang ignores XDG_CACHE_HOME, and its own JIT ignores SGLANG_CACHE_DIR too.
        "SGLANG_CACHE_DIR": cache,
        "SGLANG_JIT_CACHE_DIR": os.environ.get("SGLANG_JIT_CACHE_DIR") or os.path.join(cache, "jit"),
        "SGLANG_WARMUP_TIMEOUT": str(_PATIENCE_SECONDS),
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",  # A server's ranks are on one node.
        "HF_HUB_OFFLINE": "1",  # It reads only folders. A path that is gone would be tried as a hub id.
        "TIKTOKEN_ENCODINGS_BASE": cache,  # For gpt-oss, its chat routes would download a vocabulary. We send ids.
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",  # The trainer's are after the temperature.
        "SGLANG_MAX_NEW_TOKENS_LIMIT": "0",  # No limit but the request's.
        # The margin, or the token budget, may pass the model's positions. The rotation goes on, as the trainer's does.
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
    }
    if not on_gpu:
        return everywhere | {
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_PLUGINS": f"nibble_cpu,{_PLUGINS}",
            "SGLANG_MAMBA_CONV_DTYPE": "float32",  # Or what a delta net remembers of the last tokens is rounded.
            "OMP_NUM_THREADS": "1",
        }
    return everywhere | {
        "NCCL_SOCKET_IFNAME": "lo",
        "SGLANG_USE_CPU_ENGINE": "0",
        "SGLANG_PLUGINS": _PLUGINS,  # The names to load. With no name at all, it loads every plugin.
        # Sparse attention has a dense shortcut for short prompts, which passes the cached prefix through kv_b_proj.
        # The LoRA kernels know the adapter only of the new tokens, and raise an error for any more rows.
        "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",
        # Dense FP8 layers then keep their activations in bf16, as the trainer's do.
        "SGLANG_FORCE_FP8_MARLIN": os.environ.get("SGLANG_FORCE_FP8_MARLIN", "1"),
        # A colocated trainer may fill the GPUs unevenly. The cache is sized for the fullest either way.
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    }


def least_cache_tokens(tokens: int) -> int:
    """The smallest KV cache in which SGLang cuts no reply short: it keeps a page free, beside the last partial one."""
    return (math.ceil((tokens + _CONTEXT_MARGIN) / PAGE_TOKENS) + 2) * PAGE_TOKENS


def cpu_cache_tokens(tokens: int) -> int:
    """Left alone, SGLang would take most of the host's free memory."""
    return max(least_cache_tokens(tokens), _CPU_CACHE_TOKENS)


def state_slots(concurrency: int, on_gpu: bool) -> int:
    """How many states of each delta net a server holds. With fewer than its requests need, some of them wait."""
    return _STATES_A_REQUEST * concurrency if on_gpu else _CPU_STATES


def lora_rank(spec: AdapterSpec) -> int:
    """SGLang knows one rank, to which smaller ones are padded."""
    return max(rank for rank, _ in spec.modules.values()) if spec.modules else spec.settings.rank


def _is_on_network_storage(folder: Path) -> bool:
    weights = next(folder.glob("*.safetensors"), folder).resolve()  # They may be links.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[path] for path in (weights, *weights.parents) if path in kinds), "").startswith(_NETWORK)


def _lora_flags(base: Source, served: Served, spec: AdapterSpec) -> list[str]:
    targets, names = set(spec.settings.targets), base.family.serving.lora_names
    found = (name.rpartition(".")[0] for name in base.anatomy().shapes)
    leaves = (module.rpartition(".")[2] for module in found if target_of(module) in targets)
    # One name covers dense, shared and routed MLPs. Those left out stay zero.
    modules = list(dict.fromkeys(names.get(leaf, leaf) for leaf in leaves))
    if served.kernels.lacking and "down_proj" in modules:
        modules += ["except_experts"]
    flags = [
        "--enable-lora",
        "--lora-strict-loading",
        *("--max-lora-rank", str(lora_rank(spec))),
        *("--lora-target-modules", *modules),
        *("--max-device-loras", str(LORA_SLOTS)),
    ]
    if "experts" in targets and spec.settings.experts == "shared_outer":
        flags += ["--experts-shared-outer-loras"]
    return flags


def _gpu_flags(served: Served, rollout: RolloutSettings, cache_tokens: int | None) -> list[str]:
    flags = [
        *("--device", "cuda"),
        *("--tp-size", str(rollout.gpus)),
        *("--chunked-prefill-size", str(PREFILL_TOKENS)),
        *("--lora-backend", served.kernels.lora_backend),
    ]
    if served.kernels.runner:
        flags += ["--moe-runner-backend", served.kernels.runner]
    if "nvfp4" in served.dense:  # Blackwell's own kernels round the activations to 4 bits.
        flags += ["--fp4-gemm-backend", "marlin"]
    if rollout.colocate:
        fraction = _PLANNED_FRACTION if cache_tokens else _UNPLANNED_FRACTION
        flags += ["--mem-fraction-static", str(fraction)]
    if cache_tokens:
        flags += ["--max-total-tokens", str(cache_tokens)]
    return flags


def _cpu_flags(cache_tokens: int) -> list[str]:
    return [
        *("--device", "cpu"),
        *("--attention-backend", "torch_native"),
        *("--lora-backend", "torch_native"),
        *("--max-total-tokens", str(cache_tokens)),
        "--sleep-on-idle",
        "--disable-overlap-schedule",
        "--skip-server-warmup",
    ]
