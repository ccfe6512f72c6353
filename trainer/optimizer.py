"""Megatron's mixed-precision AdamW, with its state under the adapter's names."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor, nn

from policy.errors import CheckFailed, InputError
from trainer import megatron_patches
from trainer.settings import StageSettings

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Starts with no history, and with fp32 masters copied from the adapter as it is now."""

    def __init__(self, model: Any, factors: dict[str, nn.Parameter], settings: StageSettings) -> None:
        dtype = next(iter(factors.values())).dtype
        config = OptimizerConfig(
            lr=settings.lr,
            adam_beta1=settings.beta1,
            adam_beta2=settings.beta2,
            weight_decay=settings.weight_decay,
            clip_grad=settings.max_grad_norm,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
        )
        with megatron_patches.cuda_type_names():
            self._megatron = get_megatron_optimizer(config, [model])
        self._factors = factors

    def resync_masters(self) -> None:
        """A step writes the masters over the adapter, so they must follow any other change to it."""
        self._megatron.reload_model_params()

    def step(self, lr: float) -> float:
        """Clip and apply the accumulated gradient. Returns its norm before clipping."""
        for name, factor in self._factors.items():
            if not factor.main_grad.isfinite().all():  # type: ignore[attr-defined]
                raise CheckFailed(f"the gradient of {name} is not finite, and was not applied: lower the stage's lr")
        for group in self._megatron.param_groups:
            group["lr"] = lr
        _, norm, _ = self._megatron.step()
        # An fp32 factor's `grad` now is its `main_grad`. Left so, the next gradient would be added twice.
        self._megatron.zero_grad()
        return float(norm)

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, (master, adam) in self._masters_with_adam_state().items():
            state |= {f"{name}.{key}": value.detach().clone() for key, value in {"master": master, **adam}.items()}
        return state

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Tensor], source: str) -> None:
        for name, (master, adam) in self._masters_with_adam_state().items():
            for key, value in {"master": master, **adam}.items():
                stored = state.get(f"{name}.{key}")
                if stored is None or stored.shape != value.shape or not stored.isfinite().all():
                    raise InputError(f"{source} has no usable {name}.{key}: delete that checkpoint to use an older one")
                value.copy_(stored)

    def _masters_with_adam_state(self) -> dict[str, tuple[Tensor, dict[str, Tensor]]]:
        adams = [chained.optimizer for chained in self._megatron.chained_optimizers]
        owners = {master: adam for adam in adams for group in adam.param_groups for master in group["params"]}
        found = {}
        for name, factor in self._factors.items():
            master = getattr(factor, "main_param", factor)  # An fp32 adapter is its own master.
            state = owners[master].state[master]
            if not state:  # AdamW makes its state at its first step, with these values.
                state.update({key: torch.zeros_like(master) for key in _MOMENTS}, step=torch.zeros(()))
            found[name] = master, state
        return found
