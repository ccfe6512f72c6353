"""`nibble.load`: the 4-bit base as a transformers model, for a training loop of one's own."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory
from pydantic import ValidationError
from torch import nn
from transformers import GenerationConfig

from policy.adapter import Adapter
from policy.adapter_files import read_adapter
from policy.base import Base
from policy.errors import InputError
from policy.model import attach_adapter, load_model
from policy.names import PROJECTIONS
from policy.prepare import prepare_base, with_lora_resolved
from policy.progress import show_logs
from policy.settings import ModelSettings
from policy.skeleton import empty_model, expert_modules

_DTYPES = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp32": torch.float32, "float32": torch.float32}
_STRATEGIES = ("auto", "balanced", "sequential")


def load(base: Any, quant: Any, adapter: Any, dtype: Any, device_map: Any) -> Any:
    show_logs()
    try:
        warm_start = None if adapter is None else os.path.expanduser(adapter)
        settings = with_lora_resolved(ModelSettings(base=os.fspath(base), quant=quant, warm_start=warm_start))
    except ValidationError as error:
        raise InputError(f"nibble.load got an argument that it cannot use, so correct it: {error}") from None
    checkpoint = Base(prepare_base(settings))
    dtype = _resolve_dtype(dtype, device_map)
    devices = _resolve_devices(checkpoint, dtype, device_map)
    factors = Adapter.of(checkpoint, settings, dtype) if warm_start else None

    model = load_model(checkpoint, dtype, functools.partial(_device_of, devices))
    if factors:
        factors.load(read_adapter(Path(adapter).expanduser()), f"adapter {adapter}")
        attach_adapter(model, factors)
        model.requires_grad_(False)
    if (checkpoint.source.folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.source.folder)
    if len(set(devices.values())) > 1:
        # With another main device, a layer on the CPU would be offloaded there, and not run there.
        dispatch_model(model, devices, main_device="cpu")
    if expert_modules(model):
        model.model.register_forward_pre_hook(_PeftGuard(model))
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
        memory = None if device_map == "sequential" else get_balanced_memory(model, no_split_module_classes=whole)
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
    model = empty_model(base.config).to(dtype)
    for module in expert_modules(model):
        names = [f"{module}.{projection}.weight" for projection in PROJECTIONS]
        size = sum(
            base.packed_bytes(n) if base.is_packed(n) else math.prod(base.shapes[n]) * dtype.itemsize for n in names
        )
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
        self._model = model

    def __call__(self, *unused: Any) -> None:
        for config in getattr(self._model, "peft_config", {}).values():
            for target in getattr(config, "target_parameters", None) or ():
                if target.endswith(("gate_up_proj", "down_proj")):
                    raise InputError(
                        f"PEFT was asked to adapt {target}, and cannot reach packed experts: leave them out of its "
                        "targets. `nibble train` trains their LoRA, and nibble.load(adapter=...) applies it"
                    )
