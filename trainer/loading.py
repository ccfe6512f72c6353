"""Filling one rank's model with its share of a base and of an adapter."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from policy.adapter import Adapter
from policy.base import Base
from policy.errors import CheckFailed
from policy.names import PROJECTIONS
from trainer.layers import Experts
from trainer.model import LanguageModel

_OUTER_MODULES = {"embedding": ["model.embed_tokens"], "decoder.final_layernorm": ["model.norm"], "head": ["lm_head"]}
_TENSORS = {"weight": "weight", "bias": "bias", "expert_bias": "e_score_correction_bias"}


def fill_model(model: LanguageModel, base: Base, adapter: Adapter, device: torch.device) -> None:
    """Each part goes to the device as soon as it is read."""
    model.requires_grad_(False)
    unfilled = {id(parameter): name for name, parameter in model.named_parameters()}
    unread, unplaced = dict(model.share), dict(adapter.loras)
    for module, sources in _modules_with_sources(model):
        if isinstance(module, Experts):
            module.routed = base.read_experts(sources[0], model.share, model.config.params_dtype).to(device)
            for projection in PROJECTIONS:
                del unread[f"{sources[0]}.{projection}.weight"]
                if lora := unplaced.pop(f"{sources[0]}.{projection}", None):
                    module.routed.attach(projection, lora)
            continue
        for ours, theirs in _TENSORS.items():
            if (tensor := getattr(module, ours, None)) is not None:
                names = [f"{source}.{theirs}" for source in sources]
                stored = torch.cat([base.read(name, cut=unread.pop(name)) for name in names])
                _fill(tensor, stored.to(device, base.dtype_of(names[0], model.config.params_dtype)), names)
                unfilled.pop(id(tensor), None)
        if any(source in unplaced for source in sources):
            module.loras.extend(unplaced.pop(source, None) for source in sources)
    if left_over := [*unfilled.values(), *unread, *unplaced]:
        raise CheckFailed(f"the trainer's name map does not cover {left_over[0]}: this is a bug in nibble")
    model.to(device)  # The buffers that are computed, not stored.


def _fill(tensor: Tensor, stored: Tensor, names: list[str]) -> None:
    if stored.shape != tensor.shape:
        shapes = f"{list(tensor.shape)} for {' and '.join(names)}, not {list(stored.shape)}"
        raise CheckFailed(f"the trainer's config map gives {shapes}: this is a bug in nibble")
    tensor.data = stored


def _modules_with_sources(model: LanguageModel) -> Iterator[tuple[Any, list[str]]]:
    """Each module that may hold weights, and the Hugging Face modules that they come from."""
    for name, module in list(model.named_modules()):
        if name in _OUTER_MODULES:
            yield module, _OUTER_MODULES[name]
        elif name.startswith("decoder.layers."):
            index, _, inner = name.removeprefix("decoder.layers.").partition(".")
            if sources := model.blueprint.names.get(inner):
                yield module, [f"model.layers.{model.layers[int(index)]}.{source}" for source in sources]
