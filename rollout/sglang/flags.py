"""The command line and the environment of an SGLang server that plays for a run."""

from policy.settings import AdapterSpec, ModelSettings
from policy.source import Source
from rollout.settings import RolloutSettings

LORA_SLOTS = 3
"""Two versions of the adapter, and the base, which takes a slot too."""
PREFILL_TOKENS = 8192
"""In one pass on a GPU. SGLang would choose by the GPU's size, and the plan has to know."""
PAGE_TOKENS = 64
"""The largest unit in which the KV cache is handed out, which is sparse attention's."""

_CONTEXT_MARGIN = 6  # SGLang refuses a prompt that leaves less of its context than this.
_CPU_CACHE_TOKENS = 32_768

_LATENT_ATTENTION = ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj")
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")


def server_flags(
    base: Source,
    spec: AdapterSpec,
    model: ModelSettings,
    rollout: RolloutSettings,
    on_gpu: bool,
    tokens: int,
    cache_tokens: int | None = None,
) -> list[str]:
    """All but the address and the keys. `tokens` is the longest prompt plus reply."""
    in_bf16 = model.dtype == "bf16" or (model.dtype == "auto" and on_gpu)
    flags = [
        *("--model-path", str(base.folder)),
        *("--dtype", "bfloat16" if in_bf16 else "float32"),
        *("--context-length", str(tokens + _CONTEXT_MARGIN)),
        *("--max-running-requests", str(rollout.sglang.concurrency)),
        *("--sampling-defaults", "openai"),  # Not the model's generation_config.json, which may ask for a top-p.
        *("--log-level", "warning"),  # At info, each request and each prefill writes a line.
        "--skip-tokenizer-init",
    ]
    if in_bf16:  # Left alone, it is FP8 where the checkpoint asks for that, and for sparse attention on Blackwell.
        flags += ["--kv-cache-dtype", "bfloat16"]
    if base.scheme.kind == "modelopt":
        flags += ["--quantization", "modelopt_fp4"]
    if "shared_experts" in base.targets:  # Fused, it would be one more routed expert, in their format and their LoRA.
        flags += ["--disable-shared-experts-fusion"]
    if rollout.routing_replay:
        flags += ["--enable-return-routed-experts"]
    flags += _lora_flags(base, spec)
    flags += _gpu_flags(base, rollout, cache_tokens) if on_gpu else _cpu_flags(cache_tokens or cpu_cache_tokens(tokens))
    return [*flags, *rollout.sglang.flags]


def server_environment(on_gpu: bool) -> dict[str, str]:
    """To set over the inherited variables."""
    return {
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_USE_CPU_ENGINE": "0" if on_gpu else "1",
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",  # The trainer's are after the temperature.
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
    } | ({"SGLANG_PLUGINS": "none"} if on_gpu else {})


def least_cache_tokens(tokens: int) -> int:
    """The smallest KV cache in which SGLang cuts no reply short: it keeps a page free, beside the last partial one."""
    return (-(-(tokens + _CONTEXT_MARGIN) // PAGE_TOKENS) + 2) * PAGE_TOKENS


def cpu_cache_tokens(tokens: int) -> int:
    """Left alone, SGLang would take most of the host's free memory."""
    return max(least_cache_tokens(tokens), _CPU_CACHE_TOKENS)


def lora_rank(spec: AdapterSpec) -> int:
    return max(rank for rank, _ in spec.modules.values()) if spec.modules else spec.settings.rank


def _lora_flags(base: Source, spec: AdapterSpec) -> list[str]:
    targets = [target for target in spec.settings.targets if target in base.targets]
    modules: list[str] = []
    if "attention" in targets:
        modules += _LATENT_ATTENTION if base.config["model_type"] == "glm_moe_dsa" else _ATTENTION
    if set(targets) - {"attention"}:  # One name covers dense, shared and routed MLPs. Those left out stay zero.
        modules += _MLP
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


def _gpu_flags(base: Source, rollout: RolloutSettings, cache_tokens: int | None) -> list[str]:
    flags = [
        *("--device", "cuda"),
        *("--tp-size", str(rollout.gpus)),
        *("--chunked-prefill-size", str(PREFILL_TOKENS)),
        *("--lora-backend", "triton_v2"),
    ]
    if "experts" in base.targets:
        flags += ["--moe-runner-backend", "lora_triton" if base.scheme.kind == "float" else "lora_marlin"]
    if rollout.colocate:
        flags += ["--enable-memory-saver"]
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
    ]
