"""Forward and backward passes over samples, through Megatron's schedule, on whatever layout."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nibble.core.messages import Sample, by_episode
from nibble.trainer.batching import Pack, pack_samples
from nibble.trainer.interface import PassResult
from nibble.trainer.model.language_model import LanguageModel
from nibble.trainer.model.routing import Replay
from nibble.trainer.objectives import Loss, OverEpisodes, Tokens
from nibble.trainer.parallel import replicas
from nibble.trainer.parallel.layout import Layout
from nibble.trainer.parallel.process_group import sum_over_ranks

_PackLoss = Callable[[Tensor, Tensor], dict[str, Tensor]]
"""Takes a pack's scores, `[targets, 2]`, and the place of each target among all."""


class Passes:
    """Every rank is given the same samples, and gets the same results."""

    tokens_without_recompute: float = 0

    def __init__(self, model: LanguageModel, layout: Layout, device: torch.device) -> None:
        self._layout, self._place, self._device = layout, layout.place(torch.distributed.get_rank()), device
        self._route_format, self._stage = model.route_format, model.layers
        model.config.finalize_model_grads_func = self._finalize
        options = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self._factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
        buffers = DistributedOptimizer.compute_full_param_layout(
            self._factors, None, layout.dp * layout.cp, options, expert_data_parallel_world_size=layout.edp
        )
        self.ddp = DistributedDataParallel(model.config, options, model, full_param_layout=buffers)

    def run(
        self,
        samples: Sequence[Sample],
        loss: Loss,
        temperature: float,
        token_budget: int,
        old_logprobs: np.ndarray | None = None,
        with_entropy: bool = False,
        reference_logprobs: np.ndarray | None = None,
    ) -> PassResult:
        """With grad on, the factors get the gradient of the mean loss."""
        if not samples:
            return PassResult(np.empty(0, np.float32))
        self._route_format.check(samples)  # On every rank, so that they all stop together.
        measures = old_logprobs is None and any(sample.routes for sample in samples)
        disagreements = torch.zeros((), dtype=torch.long, device=self._device) if measures else None
        layout, place = self._layout, self._place
        packs = pack_samples(samples, token_budget, layout.dp, layout.tp * layout.cp)
        # By the packs of all ranks, as those that share experts must repeat the same collectives.
        recompute = max(pack.budgeted for pack in packs) > self.tokens_without_recompute
        packs = packs[place.dp :: layout.dp]
        packs = [pack.stripe(place.cp, layout.cp) for pack in packs] if layout.cp > 1 else packs
        known = _known_of(samples, old_logprobs=old_logprobs, reference_logprobs=reference_logprobs)
        run = partial(
            self._run, packs, len(known["episode"]), any(one.routes for one in samples), recompute, temperature
        )

        if isinstance(loss, OverEpisodes):
            # An episode may lie in several packs, on several ranks. So its loss is found from a pass of its own, and
            # the second pass takes that loss's slope for each score back into the model.
            with torch.no_grad():
                scores = run(lambda own, at: {"loss": own[:, 0]}, False, disagreements)[:, :2].requires_grad_()
            found = loss(_tokens(scores, known, with_entropy))
            slopes = torch.autograd.grad(found["loss"].sum(), scores)[0].to(self._device)
            run(lambda own, at: {"loss": (own * slopes[at]).sum(1)}, with_entropy, None)
            means = {name: value.detach().float().mean().item() for name, value in found.items()}
        else:
            there = {name: value.to(self._device) for name, value in known.items()}

            def of_pack(own: Tensor, at: Tensor) -> dict[str, Tensor]:
                return loss(_tokens(own, {name: value[at] for name, value in there.items()}, with_entropy))

            scores = run(of_pack, with_entropy, disagreements)
            means = dict(zip(self._names(of_pack), scores[:, 2:].mean(0).tolist(), strict=True))
        logprobs = scores[:, 0].detach().contiguous().numpy()
        if disagreements is None:
            return PassResult(logprobs, means)
        # Whatever the layout, each pair is routed on one rank.
        pairs = sum(sample.targets[-1] for sample in samples) * len(self._route_format.layers)
        return PassResult(logprobs, means, int(sum_over_ranks(disagreements)), pairs)

    def _names(self, loss: _PackLoss) -> list[str]:
        """Only the last stage's ranks compute the loss, and all must know what it returns."""
        return list(loss(torch.empty(0, 2, device=self._device), torch.empty(0, dtype=torch.long, device=self._device)))

    def _run(
        self,
        packs: list[Pack],
        targets: int,
        replays: bool,
        recompute: bool,
        temperature: float,
        loss: _PackLoss,
        with_entropy: bool,
        disagreements: Tensor | None,
    ) -> Tensor:
        """For each target of all ranks, on the CPU: its log-probability, its entropy, and what `loss` returned."""
        values = torch.zeros(targets, 2 + len(self._names(loss)), device=self._device)

        def forward_step(remaining: Iterator[Pack], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            pack = next(remaining).to(self._device)
            replay = Replay.of(pack, self._route_format, self._stage, disagreements) if replays else None

            def loss_sum(scores: Tensor) -> tuple[Tensor, Tensor, None]:
                found = loss(scores, pack.target_order)
                if self._place.tp == 0:
                    values[pack.target_order] = torch.stack([*scores.unbind(1), *found.values()], dim=1).detach()
                # Megatron divides the gradient by the count summed over all micro-batches and ranks.
                return found["loss"].sum(), torch.tensor(len(scores), dtype=torch.int), None

            return model(pack, temperature, with_entropy, replay, recompute), loss_sum

        if torch.is_grad_enabled():
            self.ddp.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(packs),
            model=[self.ddp],
            num_microbatches=len(packs),
            seq_length=max(len(pack.ids) for pack in packs),
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )
        return sum_over_ranks(values).cpu()

    def _finalize(self, *args: Any, **kwargs: Any) -> None:
        replicas.sum_over_expert_tensor_ranks(self._factors)
        finalize_model_grads(*args, **kwargs)


def _known_of(samples: Sequence[Sample], **logprobs: np.ndarray | None) -> dict[str, Tensor]:
    """The fields of `Tokens` that need no pass, for all targets."""
    counts, episodes = np.array([len(sample.targets) for sample in samples]), by_episode(samples)
    numbers = np.empty(len(samples), np.int64)
    for number, places in enumerate(episodes):
        numbers[places] = number
    episode = numbers.repeat(counts)
    floats = {name: values for name, values in logprobs.items() if values is not None} | {
        "engine_logprobs": [value for one in samples for value in one.engine_logprobs or [0.0] * len(one.targets)],
        "advantages": np.concatenate([np.broadcast_to(one.advantage, len(one.targets)) for one in samples]),
        "episode_tokens": np.bincount(episode)[episode],
        "mean_episode_tokens": np.full(len(episode), len(episode) / len(episodes)),
    }
    if any(sample.teacher_logprobs for sample in samples):
        floats["teacher_logprobs"] = [value for sample in samples for value in sample.teacher_logprobs]
    known = {name: torch.from_numpy(np.array(values, np.float32)) for name, values in floats.items()}
    return known | {"episode": torch.from_numpy(episode)}


def _tokens(scores: Tensor, known: dict[str, Tensor], with_entropy: bool) -> Tokens:
    logprobs, entropies = scores.unbind(1)
    unless_given = dict.fromkeys(("old_logprobs", "reference_logprobs", "teacher_logprobs"), logprobs.detach())
    return Tokens(logprobs, entropies if with_entropy else entropies.detach(), **unless_given | known)
