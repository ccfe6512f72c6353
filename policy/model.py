"""transformers' model, with packed experts and linears, sparse attention and LoRA."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from nibble.core.errors import CheckFailed
from nibble.policy.base.checkpoint import Base
from nibble.policy.cuts import Cut, whole
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.layers.indexed_attention import use_sparse_core
from nibble.policy.layers.lora import Lora, set_lora
from nibble.policy.layers.packed_linear import PackedLinear
from nibble.policy.lora.adapter import Adapter
from nibble.policy.models.skeleton import empty_model, expert_modules
from nibble.policy.names import is_routed


def load_model(
    base: Base,
    dtype: torch.dtype,
    device_of: Callable[[str], Any] = lambda name: "cpu",
    share: Mapping[str, Cut] | None = None,
) -> Any:
    """The frozen base, each part read straight to its device. Nothing in 4 bits is unpacked on the way.

    With a rank's `share`, each tensor has the shape of its part, and those outside it stay on the meta device.
    """
    model = empty_model(base.config)
    _compute_buffers(model, device_of("model.embed_tokens.weight"))
    cuts = share or {name: whole(shape) for name, shape in base.shapes.items()}
    for name in expert_modules(model):
        if f"{name}.down_proj.weight" in cuts:
            model.set_submodule(name, base.read_experts(name, cuts, dtype).to(device_of(name)))
    for name, cut in cuts.items():
        owner, _, attribute = name.rpartition(".")
        if is_routed(name):
            continue
        if name in base.formats:
            linear = PackedLinear(base.read_packed(name, cut), dtype).to(device_of(name))
            linear.bias = model.get_submodule(owner).bias
            model.set_submodule(owner, linear)
        else:
            module, tensor = model.get_submodule(owner), base.read(name, cut=cut)
            tensor = tensor.to(device_of(name), base.dtype_of(name, dtype))
            is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
            setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
            if isinstance(module, nn.Linear) and attribute == "weight":
                module.out_features, module.in_features = tensor.shape
    if base.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
        model.lm_head.out_features = len(model.lm_head.weight)
    model.config.dtype = dtype
    use_sparse_core(model)
    return model.requires_grad_(False).eval()


def _compute_buffers(model: Any, device: Any) -> None:
    """Those that no checkpoint stores, such as the rotary frequencies."""
    for name, module in model.named_modules():
        if computed := module._non_persistent_buffers_set:
            for key in computed:
                setattr(module, key, torch.full_like(getattr(module, key), torch.nan, device="cpu"))
            model._init_weights(module)
            for key in computed:
                if (buffer := getattr(module, key)).isnan().any():
                    raise CheckFailed(f"transformers gave {name}.{key} no value: this is a bug in nibble")
                setattr(module, key, buffer.to(device))


def attach_adapter(model: nn.Module, adapter: Adapter) -> None:
    modules = dict(model.named_modules())
    for name, lora in adapter.loras.items():
        lora.to(next(iter(_owner(modules, name).state_dict().values())).device)
    _place(modules, adapter.loras)


@contextmanager
def swapped(modules: Mapping[str, nn.Module], attached: Adapter, other: Adapter) -> Iterator[None]:
    """The model computes with `other`, whose ranks and targets may differ. `modules` are by transformers' names."""
    try:
        _place(modules, dict.fromkeys(attached.loras) | other.loras)
        yield
    finally:
        _place(modules, dict.fromkeys(other.loras))
        _place(modules, attached.loras)


def _place(modules: Mapping[str, nn.Module], loras: Mapping[str, Lora | None]) -> None:
    for name, lora in loras.items():
        if isinstance(owner := _owner(modules, name), RoutedExperts):
            owner.attach(name.rpartition(".")[2], lora)
        else:
            set_lora(owner, lora)


def _owner(modules: Mapping[str, nn.Module], name: str) -> nn.Module:
    return modules[name.rpartition(".")[0] if is_routed(name) else name]
