"""transformers' model, with packed experts, sparse attention and LoRA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from policy.adapter import Adapter
from policy.base import Base
from policy.cpu_linear import CpuLinear
from policy.experts import RoutedExperts
from policy.glm_attention import use_sparse_core
from policy.skeleton import empty_model, expert_modules


def load_model(base: Base, dtype: torch.dtype, device_of: Callable[[str], Any] = lambda name: "cpu") -> Any:
    """The frozen base, each part read straight to its device. No 4-bit expert is unpacked on the way."""
    model = empty_model(base.config)
    for name in expert_modules(model):
        model.set_submodule(name, base.read_experts(name, dtype=dtype).to(device_of(name)))
    weights = {
        name: base.read(name).to(device_of(name), base.dtype_of(name, dtype))
        for name, shape in base.shapes.items()
        if len(shape) < 3
    }
    model.load_state_dict(model.state_dict() | weights, assign=True)
    if base.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    # The frequencies are computed, not stored, so they are still on the meta device.
    model.model.rotary_emb = type(model.model.rotary_emb)(base.config).to(model.model.embed_tokens.weight.device)
    model.config.dtype = dtype
    use_sparse_core(model)
    return model.requires_grad_(False).eval()


def attach_adapter(model: nn.Module, adapter: Adapter) -> None:
    for name, lora in adapter.loras.items():
        parent_name, _, child = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        lora.to(next(iter(parent.state_dict().values())).device)
        if isinstance(parent, RoutedExperts):
            parent.attach(child, lora)
        else:  # It stays an nn.Linear under its own name, for other libraries to find.
            linear = parent.get_submodule(child)
            linear.lora = lora
            if not isinstance(linear, CpuLinear):
                linear.register_forward_hook(_add_lora)


def _add_lora(linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + linear.lora(inputs[0])
