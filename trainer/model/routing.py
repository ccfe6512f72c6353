"""Routing replay: each token goes to the experts that the engine chose, with the weights of our own router.

Megatron's `RouterReplay` keeps its routes in process-wide queues, which the caller must switch and refill in step
with the pipeline's schedule and with recompute. Ours travel with the pack, so every pass over it finds its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nibble.core.errors import CheckFailed
from nibble.core.messages import Sample, check_routed_alike
from nibble.trainer.batching import Pack
from nibble.trainer.parallel.process_group import stripes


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
        check_routed_alike(samples)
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
    """By layer, `[own tokens, top_k]`."""
    readers: Tensor
    """`[own tokens]`: how many samples each token stands for. Padding stands for none."""
    disagreements: Tensor | None
    """If given, the routers add to it the (token, layer) pairs at which they would have chosen otherwise."""
    counted: set[int] = field(default_factory=set)
    """The layers that have done so. A recomputed layer routes twice."""

    @staticmethod
    def of(pack: Pack, form: RouteFormat, stage: range, disagreements: Tensor | None) -> "Replay":
        played = form.read(b"".join(pack.routes))
        columns = [column for column, layer in enumerate(form.layers) if layer in stage]
        context, tensor = stripes()
        tokens, size = len(pack.ids) * context.count, len(pack.ids) // tensor.count
        experts = np.empty((len(columns), tokens, form.top_k), np.int32)
        experts[:, : len(played)] = played[:, columns].swapaxes(0, 1)
        experts[:, len(played) :] = np.arange(form.top_k)  # Any will do for padding.

        first = size * tensor.index * context.count + context.index
        part = slice(first, first + size * context.count, context.count)
        own = torch.from_numpy(experts[:, part]).to(pack.ids.device)
        readers = pack.readers.repeat_interleave(pack.lengths, output_size=tokens)[part]
        return Replay({form.layers[column]: own[i] for i, column in enumerate(columns)}, readers, disagreements)


class ReplayingRouter(nn.Module):
    """transformers' router. With a `replay`, its top-k gives the engine's experts, and it goes on to weigh those."""

    replay: Replay | None = None

    def __init__(self, router: nn.Module, layer: int, experts: int) -> None:
        super().__init__()
        self.router, self._layer, self._experts = router, layer, experts

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, and the weights and numbers of the chosen experts: `[own tokens, top_k]`."""
        if (replay := self.replay) is None:
            return self.router(*inputs)
        with _ForcedTopK(replay.experts[self._layer].long(), self._experts) as top_k:
            outputs = self.router(*inputs)
        if outputs[2] is not top_k.forced:
            raise CheckFailed(f"the router of layer {self._layer} did not take its route: this is a bug in nibble")
        if replay.disagreements is not None and self._layer not in replay.counted:
            replay.counted.add(self._layer)
            differs = (top_k.own.sort().values != top_k.forced.sort().values).any(1)
            replay.disagreements.add_((differs * replay.readers).sum())
        return outputs


class _ForcedTopK(TorchFunctionMode):
    """Replaces the top-k over all experts. A router may first take others, over groups of them."""

    own: Tensor

    def __init__(self, forced: Tensor, experts: int) -> None:
        super().__init__()
        self.forced, self._scores_shape = forced, (len(forced), experts)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or args[0].shape != self._scores_shape:
            return result
        self.own = result.indices
        return torch.return_types.topk((args[0].gather(1, self.forced), self.forced))
