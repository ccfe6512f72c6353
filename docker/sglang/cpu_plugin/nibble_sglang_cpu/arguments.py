"""Refuses a command line that the stand-ins cannot honour, and skips the choices that SGLang makes by asking a GPU."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import model_hook
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.server_args import ServerArgs

from nibble_sglang_cpu.patching import replace, wrap

_ALLOWED: dict[str, tuple[Any, ...]] = {
    "device": ("cpu",),
    "attention_backend": ("torch_native",),
    "prefill_attention_backend": (None, "torch_native"),
    "decode_attention_backend": (None, "torch_native"),
    "moe_runner_backend": ("auto", "triton"),
    "kv_cache_dtype": ("auto",),
    "tp_size": (1, 2),
    "pp_size": (1,),
    "speculative_algorithm": (None,),
    "enable_hierarchical_cache": (False,),
}
_ALLOWED_WITH_LORA = {"lora_backend": ("torch_native",)}


def install() -> None:
    wrap(ServerArgs, "resolve_once", _resolve_if_allowed)
    # For sparse attention, both read the GPU's compute capability, to choose an FP8 cache and the kernels for it.
    replace(model_hook, "_dsa_kv_cache_dtype_default", lambda view: {})
    replace(model_hook, "_dsa_split_backend_resolution", _single_token_pages)


def _resolve_if_allowed(resolve: Callable[[Any], Any], arguments: Any) -> Any:
    given = resolving_view(arguments)
    for name, allowed in (_ALLOWED | (_ALLOWED_WITH_LORA if given.enable_lora or given.lora_paths else {})).items():
        if (value := getattr(given, name)) not in allowed:
            flag = "--" + name.replace("_", "-")
            mend = f"pass {flag} {allowed[0]}" if allowed[0] else "leave it out"
            raise ValueError(f"SGLANG_USE_CPU_ENGINE is set, and the CPU server cannot honour {flag} {value}: {mend}")
    return resolve(arguments)


def _single_token_pages(view: Any) -> dict[str, Any]:
    """The GPU's kernels need pages of 64 tokens, with which a test's short prompts would never share a prefix."""
    return {"page_size": 1}
