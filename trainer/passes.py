"""Forward and backward passes over samples, through Megatron's schedule, on whatever layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from policy.messages import Sample
from trainer import replicas
from trainer.batching import Pack, pack_samples
from trainer.layout import Layout
from trainer.losses import Objective
from trainer.model import LanguageModel
from trainer.process_group import sum_over_ranks
from trainer.routing import Replay


@dataclass(frozen=True)
class Outcome:
    values: Tensor
    """The objective's `[targets, 2]`."""
    logprobs: Tensor
    disagreements: int = 0
    """Of the routed (token, layer) pairs, at how many our routers would have chosen other experts."""
    compared: int = 0
    """How many such pairs were compared."""


class Passes:
    """Every rank is given the same samples, and gets the same results."""

    def __init__(self, model: LanguageModel, layout: Layout, device: torch.device) -> None:
        self._layout, self._place, self._device = layout, layout.place(torch.distributed.get_rank()), device
        self._route_format, self._stage = model.route_format, model.layers
        model.config.finalize_model_grads_func = self._finalize
        options = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self._factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
        buffers = DistributedOptimizer.compute_full_param_layout(
            self._factors, None, layout.dp, options, expert_data_parallel_world_size=layout.edp
        )
        self.ddp = DistributedDataParallel(model.config, options, model, full_param_layout=buffers)

    def run(self, samples: Sequence[Sample], objective: Objective, temperature: float, token_budget: int) -> Outcome:
        """With grad on, the factors get the gradient of the mean of the objective's first column."""
        if not samples:
            return Outcome(torch.empty(0, 2), torch.empty(0))
        self._route_format.check(samples)  # On every rank, so that they all stop together.
        replays = any(sample.routes for sample in samples)
        measures = replays and objective.sees_samples_first
        disagreements = torch.zeros((), dtype=torch.long, device=self._device) if measures else None
        packs = pack_samples(samples, token_budget, self._layout.dp, self._layout.tp)[self._place.dp :: self._layout.dp]
        values = torch.zeros(sum(len(sample.targets) for sample in samples), 3, device=self._device)

        def forward_step(remaining: Iterator[Pack], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            pack = next(remaining).to(self._device)
            replay = Replay.of(pack, self._route_format, self._stage, disagreements) if replays else None

            def loss_sum(scores: Tensor) -> tuple[Tensor, Tensor, None]:
                per_target = objective(pack.target_order, *scores.unbind(1))
                if self._place.tp == 0:
                    values[pack.target_order] = torch.cat([per_target, scores[:, :1]], dim=1).detach()
                # Megatron divides the gradient by the count summed over all micro-batches and ranks.
                return per_target[:, 0].sum(), torch.tensor(len(per_target), dtype=torch.int), None

            return model(pack, temperature, objective.needs_entropy, replay), loss_sum

        if torch.is_grad_enabled():
            self.ddp.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(packs),
            model=[self.ddp],
            num_microbatches=len(packs),
            seq_length=token_budget,
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )
        values = sum_over_ranks(values).cpu()
        if disagreements is None:
            return Outcome(values[:, :2], values[:, 2])
        # Whatever the layout, each pair is routed on one rank.
        pairs = sum(sample.targets[-1] for sample in samples) * len(self._route_format.layers)
        return Outcome(values[:, :2], values[:, 2], int(sum_over_ranks(disagreements)), pairs)

    def _finalize(self, *args: Any, **kwargs: Any) -> None:
        replicas.sum_over_expert_tensor_ranks(self._factors)
        finalize_model_grads(*args, **kwargs)
