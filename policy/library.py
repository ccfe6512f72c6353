"""`nibble.load`: the 4-bit base as a transformers model, for a training loop of one's own."""

import functools
import math
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory
from peft.tuners.tuners_utils import check_target_module_exists
from pydantic import ValidationError
from torch import nn
from transformers import GenerationConfig

from nibble.core.errors import InputError
from nibble.core.files import read_json
from nibble.core.progress import show_logs
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prepare import prepare_base
from nibble.policy.lora.adapter import Adapter
from nibble.policy.lora.files import read_for_base
from nibble.policy.lora.warm_start import resolve_model
from nibble.policy.matmul import AUTO, checked_matmul, use_matmul
from nibble.policy.model import attach_adapter, load_model
from nibble.policy.models.skeleton import empty_model, expert_modules
from nibble.policy.names import PROJECTIONS, is_routed
from nibble.policy.settings import ModelChoice

_DTYPES = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp32": torch.float32, "float32": torch.float32}
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def load(base: Any, quant: Any, adapter: Any, dtype: Any, device_map: Any) -> Any:
    show_logs()
    try:
        warm_start = None if adapter is None else Path(adapter).expanduser()
        settings = resolve_model(ModelChoice(base=os.fspath(base), quant=quant), warm_start)
    except ValidationError as error:
        raise InputError(f"nibble.load got an argument that it cannot use, so correct it: {error}") from None
    checkpoint = Base(prepare_base(settings))
    dtype = _resolve_dtype(dtype, device_map)
    devices = _resolve_devices(checkpoint, dtype, device_map)
    for gpu in sorted({device for device in devices.values() if device.startswith("cuda")}):
        checked_matmul("auto", checkpoint, dtype, gpu)  # To fail before the load, and not at first use.
    factors = None
    if warm_start:
        spec, tensors = read_for_base(warm_start, checkpoint)
        # With an A each for gate and up, as safetensors refuses a state dict that holds one tensor twice.
        factors = Adapter(checkpoint, replace(spec, shares_gate_up_a=False), dtype)
        factors.load(tensors, f"adapter {adapter}")
    generation = checkpoint.source.folder / "generation_config.json"
    defaults = GenerationConfig.from_dict(read_json(generation)) if generation.exists() else None

    model = load_model(checkpoint, dtype, functools.partial(_device_of, devices))
    use_matmul(model, AUTO)
    if factors:
        attach_adapter(model, factors)
        model.requires_grad_(False)
    outer = checkpoint.source.stored_config  # A vision checkpoint may have its special ids only there.
    model.generation_config.update(**{key: outer[key] for key in _SPECIAL_IDS if outer.get(key) is not None})
    model.generation_config = defaults or model.generation_config
    if len(set(devices.values())) > 1:
        # With another main device, a layer on the CPU would be offloaded there, and not run there.
        dispatch_model(model, devices, main_device="cpu")
    if expert_modules(model):
        model.model.register_forward_pre_hook(_PeftGuard(model))
    if expert_modules(model) or checkpoint.formats:
        model.save_pretrained = functools.partial(_save_with_warning, model)
    return model


def _resolve_dtype(dtype: Any, device_map: Any) -> torch.dtype:
    if dtype in (None, "auto"):
        places = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
        on_cpu = device_map != 0 and all(str(place).startswith("cpu") for place in places)
        return torch.bfloat16 if torch.cuda.is_available() and not on_cpu else torch.float32
    resolved = _DTYPES.get(dtype, dtype)
    if resolved not in (torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"dtype is {dtype!r}: use None, torch.float32, torch.bfloat16 or torch.float16")
    return resolved


def _resolve_devices(base: Base, dtype: torch.dtype, device_map: Any) -> dict[str, Any]:
    if isinstance(device_map, str) and device_map in _STRATEGIES:
        model = _as_large_as_loaded(base, dtype)
        whole = list(model._no_split_modules)
        balanced = get_balanced_memory(model, no_split_module_classes=whole, low_zero=device_map == "balanced_low_0")
        memory = None if device_map == "sequential" else balanced
        device_map = dict(infer_auto_device_map(model, memory, no_split_module_classes=whole))
    elif not isinstance(device_map, dict):
        device_map = {"": "cpu" if device_map is None else device_map}
    for name in base.shapes:
        _device_of(device_map, name)
    return {module: _usable(device) for module, device in device_map.items()}


def _usable(device: Any) -> str:
    try:
        return str(torch.empty(0, device=device).device)
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = "the model does not fit in memory" if device == "disk" else str(error)
        raise InputError(f"device_map has {device!r}, where nibble cannot load ({cause}): use other devices") from None


def _as_large_as_loaded(base: Base, dtype: torch.dtype) -> Any:
    def size_of(name: str) -> int:
        return base.packed_bytes(name) if name in base.formats else math.prod(base.shapes[name]) * dtype.itemsize

    model = empty_model(base.config).to(dtype)
    linears = [name.removesuffix(".weight") for name in base.formats if not is_routed(name)]
    for module in (*expert_modules(model), *linears):
        size = sum(size_of(name) for name in base.shapes if name.startswith(f"{module}."))
        stand_in = nn.Module()
        stand_in.register_buffer("bytes", torch.empty(size, dtype=torch.uint8, device="meta"))
        model.set_submodule(module, stand_in)
    return model


def _device_of(devices: dict[str, Any], name: str) -> Any:
    if owners := [module for module in devices if not module or f"{name}.".startswith(f"{module}.")]:
        return devices[max(owners, key=len)]
    raise InputError(f"device_map gives no device for {name}: add its module")


class _PeftGuard:
    """PEFT finds no parameter to adapt in packed experts, and would go on with at most a warning."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._an_expert = model, f"{expert_modules(model)[0]}.0"

    def __call__(self, *unused: Any) -> None:
        mend = "`nibble train` trains their LoRA, and nibble.load(adapter=...) applies it"
        for config in getattr(self._model, "peft_config", {}).values():
            for target in getattr(config, "target_parameters", None) or ():
                if target.endswith(("gate_up_proj", "down_proj")):
                    raise InputError(
                        f"PEFT was asked to adapt {target}, and cannot reach packed experts: leave them out. {mend}"
                    )
            if getattr(config, "target_modules", None) and any(
                check_target_module_exists(config, f"{self._an_expert}.{name}") for name in PROJECTIONS
            ):
                warnings.warn(
                    f"PEFT adapts only the dense and shared MLPs, not the routed experts. {mend}", stacklevel=1
                )


def _save_with_warning(model: Any, *args: Any, **kwargs: Any) -> None:
    warnings.warn(
        "save_pretrained writes experts and 4-bit layers as nibble holds them, and from_pretrained would leave them "
        "random. For a checkpoint, use `nibble quantize` or `nibble export`",
        stacklevel=2,
    )
    type(model).save_pretrained(model, *args, **kwargs)
