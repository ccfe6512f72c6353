"""An SGLang plugin that corrects how it chooses a model's class, and loads Mixtral in NVFP4."""

from collections.abc import Callable
from typing import Any, NoReturn


def install() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.model_loader.utils.resolve_transformers_arch", _refuse, HookType.REPLACE)
    HookRegistry.register("sglang.srt.model_loader.utils.get_model_architecture", _keep_mixtral, HookType.AROUND)
    excluded = "sglang.srt.layers.quantization.modelopt_quant.ModelOptQuantConfig.is_layer_excluded"
    HookRegistry.register(excluded, _by_whole_name, HookType.AROUND)


def _refuse(model: Any, architectures: list[str]) -> NoReturn:
    """In want of a class, SGLang would build transformers' model, and trust the code beside the checkpoint."""
    raise ValueError(f'SGLang has no class {architectures}: correct "architectures" in the base\'s config.json')


def _by_whole_name(is_excluded: Callable[[Any, str], bool], config: Any, prefix: str) -> bool:
    """SGLang's Mixtral leaves the first word out of its layers' names."""
    return is_excluded(config, prefix) or (prefix.startswith("layers.") and is_excluded(config, f"model.{prefix}"))


def _keep_mixtral(choose: Callable[[Any], Any], model: Any) -> Any:
    """For NVFP4, SGLang would take another class, whose experts are separate layers that LoRA does not reach."""
    quantization = model.quantization
    if model.hf_config.model_type == "mixtral" and quantization == "modelopt_fp4":
        model.quantization = None
    try:
        return choose(model)
    finally:
        model.quantization = quantization
