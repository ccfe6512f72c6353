"""SGLang's own classes for the architectures that nibble trains, each imported only if it is asked for.

As the external package of models, this has no classes, and keeps SGLang from importing all that it knows.
"""

import importlib
from collections.abc import Callable
from typing import Any

from nibble_sglang_cpu.patching import wrap

_TEXT, _VISION = "ForCausalLM", "ForConditionalGeneration"
_MODULES = {
    **{f"Deepseek{version}{_TEXT}": "deepseek_v2" for version in ("V3", "V32")},
    **{f"Gemma{number}{_TEXT}": f"gemma{number}_causal" for number in (3, 4)},
    **{f"Gemma{number}{_VISION}": f"gemma{number}_mm" for number in (3, 4)},
    **{f"Qwen3_5{kind}{_TEXT}": "qwen3_5_text" for kind in ("", "Moe")},
    **{f"Qwen3_5{kind}{_VISION}": "qwen3_5" for kind in ("", "Moe")},
    **{f"{name}{_TEXT}": "glm4_moe" for name in ("Glm4Moe", "GlmMoeDsa")},
    **{f"{name}{_TEXT}": name.lower() for name in ("GraniteMoe", "Llama", "Ministral3", "Mistral", "Mixtral")},
    **{f"{name}{_TEXT}": name.lower() for name in ("Olmoe", "Qwen2", "Qwen3")},
    f"Gemma4Unified{_VISION}": "gemma4_unified",
    f"Glm4MoeLite{_TEXT}": "glm4_moe_lite",
    f"GptOss{_TEXT}": "gpt_oss",
    f"KimiK25{_VISION}": "kimi_k25",
    f"MiniMaxM2{_TEXT}": "minimax_m2",
    f"Mistral3{_VISION}": "mistral",
    f"Qwen3Moe{_TEXT}": "qwen3_moe",
    f"Qwen3Next{_TEXT}": "qwen3_next",
}
# How a module's name begins, and the part of this plugin that it needs.
_PARTS = {"gemma4": "gemma4", "minimax": "minimax", "qwen3_5": "delta_nets", "qwen3_next": "delta_nets"}


def install() -> None:
    from sglang.srt.models.registry import _ModelRegistry

    for method in ("is_arch_supported", "resolve_model_cls"):
        wrap(_ModelRegistry, method, _import_first)


def _import_first(method: Callable[..., Any], registry: Any, *asked: Any, **named: Any) -> Any:
    (names,) = (*asked, *named.values())
    for name in [names] if isinstance(names, str) else names:
        if (module := _MODULES.get(name)) and name not in registry.models:
            for part in (part for start, part in _PARTS.items() if module.startswith(start)):
                importlib.import_module(f"nibble_sglang_cpu.{part}").install()
            registry.models[name] = getattr(importlib.import_module(f"sglang.srt.models.{module}"), name)
    return method(registry, names)
