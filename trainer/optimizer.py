"""Megatron's distributed mixed-precision AdamW, with its state under the adapter's names."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from torch import Tensor

from nibble.core.errors import Collapsed, InputError
from nibble.policy.cuts import shape_of
from nibble.policy.lora.adapter import Adapter
from nibble.trainer.parallel import megatron_patches
from nibble.trainer.parallel.process_group import sum_over_ranks
from nibble.trainer.parallel.replicas import is_first_copy
from nibble.trainer.settings import StageSettings

_MOMENTS = ("exp_avg", "exp_avg_sq")
STATE = ("master", *_MOMENTS)


class Optimizer:
    """Starts with no history, and with fp32 masters copied from the adapter as it is now.

    The data-parallel ranks that hold a factor each keep the state of one range of it.
    """

    def __init__(self, model: Any, adapter: Adapter, settings: StageSettings, device: torch.device) -> None:
        config = OptimizerConfig(
            lr=settings.lr,
            adam_beta1=settings.beta1,
            adam_beta2=settings.beta2,
            weight_decay=settings.weight_decay,
            clip_grad=settings.max_grad_norm,
            bf16=adapter.dtype == torch.bfloat16,
            params_dtype=adapter.dtype,
            use_distributed_optimizer=True,
        )
        frozen = {factor for name, factor in adapter.parameters().items() if name in adapter.frozen}
        undecayed: Any = {ParamKey(predicate=ParamPredicate("frozen", lambda one: one in frozen)): {"wd_mult": 0.0}}
        with megatron_patches.cuda_type_names():
            self._megatron = get_megatron_optimizer(config, [model], undecayed, use_gloo_process_groups=False)
        for group in self._megatron.param_groups:  # Megatron leaves this to its scheduler.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            if device.type == "cpu":  # torch's default there makes several passes over each tensor.
                group["fused"] = True
        self._adapter, self._device, self.steps = adapter, device, 0
        self._owned: dict[str, tuple[slice, dict[str, Tensor]]] = {}
        for chained in self._megatron.chained_optimizers:
            for name, factor in adapter.parameters().items():
                if factor in getattr(chained, "model_param_group_index_map", ()):
                    self._owned[name] = _range_and_state(chained, factor)

    def resync_masters(self) -> None:
        """A step writes the masters over the adapter, so they must follow any other change to it."""
        self._megatron.reload_model_params()

    def step(self, lr: float) -> float:
        """Clip and apply the accumulated gradient. Returns its norm before clipping."""
        for name, square in self.squared_norms("gradient").items():
            if not square < torch.inf:
                raise Collapsed(f"the gradient of {name} is not finite, and was not applied: lower the stage's lr")
        for group in self._megatron.param_groups:
            group["lr"] = lr
        _, norm, _ = self._megatron.step()
        self._megatron.zero_grad()
        self.steps += 1
        return float(norm)

    def gathered(self, kind: str) -> Iterator[dict[str, Tensor]]:
        """A layer at a time, the whole of each factor's `weight`, `gradient`, or one of `STATE`.

        Every rank must run through it, and only rank 0 is given anything: tensors on the CPU.
        """
        adapter, pieces = self._adapter, self._pieces(kind)
        dtype = adapter.dtype if kind == "weight" else torch.float32
        for names in adapter.names_by_layer():
            sizes = [math.prod(adapter.shapes[name]) for name in names]
            buffer = torch.zeros(sum(sizes), dtype=dtype, device=self._device)
            for name, flat in zip(names, buffer.split(sizes), strict=True):
                if name in pieces:
                    span, values = pieces[name]
                    part = flat.new_zeros(shape_of(adapter.cuts[name]))
                    part.view(-1)[span] = values
                    flat.view(adapter.shapes[name])[adapter.cuts[name]] = part
            if dist.get_world_size() > 1:  # As integers, since adding 0.0 would change the bits of -0.0.
                dist.reduce(buffer.view(torch.uint8), 0)
            if dist.get_rank() == 0:
                flats = zip(names, buffer.cpu().split(sizes), strict=True)
                yield {name: flat.view(adapter.shapes[name]) for name, flat in flats}

    def _pieces(self, kind: str) -> dict[str, tuple[slice, Tensor]]:
        """By factor: a range of this rank's flattened part, and the values there. Each weight is on one rank only."""
        factors: dict[str, Any] = self._adapter.parameters()
        found = {}
        for name, (span, state) in self._owned.items():
            if is_first_copy(factor := factors[name]):
                whole = {"weight": factor.detach(), "gradient": factor.main_grad}.get(kind)
                found[name] = span, state[kind] if whole is None else whole.view(-1)[span]
        return found

    def squared_norms(self, kind: str) -> dict[str, float]:
        """Of each whole factor. All ranks get the same."""
        pieces, zero = self._pieces(kind), torch.zeros((), dtype=torch.float64, device=self._device)
        own = [
            torch.linalg.vector_norm(pieces[name][1], dtype=torch.float64) if name in pieces else zero
            for name in self._adapter.shapes
        ]
        return dict(zip(self._adapter.shapes, sum_over_ranks(torch.stack(own).square()).tolist(), strict=True))

    @torch.no_grad()
    def load_state(self, stored: Mapping[str, Tensor], source: str) -> None:
        """From whole tensors, which any layout may have saved. Only this rank's parts are read."""

        def read(name: str, shape: tuple[int, ...], cut: Any = ()) -> Tensor:
            tensor = stored.get(name)
            if tensor is None or tensor.shape != shape or not (part := tensor[cut]).isfinite().all():
                raise InputError(f"{source} has no usable {name}: delete that checkpoint to use an older one")
            return part

        self.steps = int(read(f"{next(iter(self._adapter.shapes))}.step", ()))
        for name, (span, state) in self._owned.items():
            for kind in STATE:
                state[kind].copy_(
                    read(f"{name}.{kind}", self._adapter.shapes[name], self._adapter.cuts[name]).flatten()[span]
                )
            state["step"].fill_(self.steps)
        for group in self._megatron.param_groups:  # Where Transformer Engine's Adam counts, if Megatron found that.
            group["step"] = self.steps


def _range_and_state(optimizer: Any, factor: Tensor) -> tuple[slice, dict[str, Tensor]]:
    group, order = optimizer.model_param_group_index_map[factor]
    master = optimizer.optimizer.param_groups[group]["params"][order]  # Of an fp32 factor, a view of it.
    state = optimizer.optimizer.state[master]
    if not state:  # AdamW makes its state at its first step, with these values.
        state.update({key: torch.zeros_like(master) for key in _MOMENTS}, step=torch.zeros(()))
    span = optimizer._get_model_param_range_map(factor)["param"]
    return slice(span.start, span.end), {"master": master.detach(), **state}
