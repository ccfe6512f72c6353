"""transformers' model, with packed experts and LoRA."""

from typing import Any

from torch import Tensor, nn

from policy.adapter import Adapter
from policy.base import Base, empty_model
from policy.experts import RoutedExperts
from policy.lora import Lora
from policy.precision import Precision


def load_model(base: Base, precision: Precision) -> Any:
    """The frozen base. No expert is ever unpacked on the way."""
    model = empty_model(base.config)
    for name in [name for name, _ in model.named_modules() if name.endswith(".mlp.experts")]:
        model.set_submodule(name, base.read_experts(name, range(base.config.n_routed_experts)))
    weights = {
        name: base.read(name).to(precision.of_weight(name), copy=True)
        for name, shape in base.shapes.items()
        if len(shape) < 3
    }
    model.load_state_dict(model.state_dict() | weights, assign=True)
    # The frequencies are computed, not stored, so they are still on the meta device.
    model.model.rotary_emb = type(model.model.rotary_emb)(base.config)
    return model.requires_grad_(False).eval()


def attach_adapter(model: nn.Module, adapter: Adapter) -> None:
    for name, lora in adapter.loras.items():
        parent_name, _, child = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        if isinstance(parent, RoutedExperts):
            parent.loras[child] = lora
        else:
            parent.set_submodule(child, _AdaptedLinear(parent.get_submodule(child), lora))


class _AdaptedLinear(nn.Module):
    def __init__(self, base: nn.Module, lora: Lora) -> None:
        super().__init__()
        self.base, self.lora = base, lora

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora(x)
