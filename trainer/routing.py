"""Routing replay: each token goes to the experts that the engine chose, with the weights of our own router.

Megatron's `RouterReplay` keeps its routes in process-wide queues, which the caller must switch and refill in step
with the pipeline's schedule and with recompute. Ours travel with the pack, so every pass over it finds its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from policy.errors import CheckFailed
from policy.messages import Sample
from trainer.batching import Pack


@dataclass(frozen=True)
class RouteFormat:
    """What a model's routes are made of."""

    layers: tuple[int, ...]
    """Those that have routed experts, on any pipeline stage."""
    top_k: int
    experts: int

    def read(self, routes: bytes) -> np.ndarray:
        return np.frombuffer(routes, np.uint16).reshape(-1, len(self.layers), self.top_k)

    def check(self, samples: Sequence[Sample]) -> None:
        """Megatron's dispatcher counts on `top_k` different experts a token, and may hang or crash otherwise."""
        if 0 < (carrying := sum(bool(sample.routes) for sample in samples)) < len(samples):
            raise CheckFailed(
                f"routing replay needs routes in all {len(samples)} samples or in none, but {carrying} have them"
            )
        for tokens, routes in {(len(sample.ids), sample.routes) for sample in samples if sample.routes}:
            shape = [tokens - 1, len(self.layers), self.top_k]
            if len(routes) != (size := 2 * shape[0] * shape[1] * shape[2]):
                raise CheckFailed(
                    f"the routes of a sample of {tokens} tokens should be {size} bytes, uint16 {shape}, but are "
                    f"{len(routes)}: see that the engine serves the trainer's base, with as many layers"
                )
            chosen = np.sort(self.read(routes))
            if (is_wrong := (chosen[..., -1] >= self.experts) | (chosen[..., 1:] == chosen[..., :-1]).any(-1)).any():
                token, layer = np.argwhere(is_wrong)[0]
                raise CheckFailed(
                    f"a sample's route for token {token} in layer {self.layers[layer]} should be {self.top_k} "
                    f"different experts below {self.experts}, but is {chosen[token, layer].tolist()}: "
                    "see that the engine serves the trainer's base, and records routes in every layer"
                )


@dataclass(frozen=True)
class Replay:
    """The routes of one pack, for this rank's layers and its part of the sequence."""

    experts: dict[int, Tensor]
    """By layer, `[tokens / tp, top_k]`."""
    readers: Tensor
    """`[tokens / tp]`: how many samples each token stands for. Padding stands for none."""
    disagreements: Tensor | None
    """If given, the routers add to it the (token, layer) pairs at which they would have chosen otherwise."""
    counted: set[int] = field(default_factory=set)
    """The layers that have done so. A recomputed layer routes twice."""

    @staticmethod
    def of(pack: Pack, form: RouteFormat, stage: range, disagreements: Tensor | None) -> "Replay":
        played = form.read(b"".join(pack.routes))
        columns = [column for column, layer in enumerate(form.layers) if layer in stage]
        experts = np.empty((len(columns), len(pack.ids), form.top_k), np.int32)
        experts[:, : len(played)] = played[:, columns].swapaxes(0, 1)
        experts[:, len(played) :] = np.arange(form.top_k)  # Any will do for padding.

        size = len(pack.ids) // parallel_state.get_tensor_model_parallel_world_size()
        first = size * parallel_state.get_tensor_model_parallel_rank()
        own = torch.from_numpy(experts[:, first : first + size]).to(pack.ids.device)
        readers = pack.readers.repeat_interleave(pack.lengths, output_size=len(pack.ids))[first : first + size]
        return Replay({form.layers[column]: own[i] for i, column in enumerate(columns)}, readers, disagreements)


class ReplayingRouter(TopKRouter):
    """Megatron's router, unless the pack has routes."""

    def routing(self, logits: Tensor, *, packed_seq_params: Any, **others: Any) -> tuple[Tensor, Tensor]:
        """Each token's weight for every expert, and whether it goes there: both `[tokens / tp, experts]`."""
        replay: Replay | None = packed_seq_params.replay
        if replay is None:
            return super().routing(logits, packed_seq_params=packed_seq_params, **others)
        weights, is_chosen = topk_routing_with_score_function(
            logits.flatten(0, 1),
            self.topk,
            use_pre_softmax=self.config.moe_router_pre_softmax,
            scaling_factor=self.config.moe_router_topk_scaling_factor,
            score_function=self.score_function,
            precomputed_indices=replay.experts[self.layer_number - 1].long(),
        )
        if replay.disagreements is not None and self.layer_number not in replay.counted:
            replay.counted.add(self.layer_number)
            _, is_own_choice = super().routing(logits.detach(), packed_seq_params=packed_seq_params, **others)
            replay.disagreements.add_(((is_own_choice != is_chosen).any(1) * replay.readers).sum())
        return weights, is_chosen
