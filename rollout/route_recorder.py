"""Noting which experts transformers' model chooses while it decodes a batch."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from policy.experts import RoutedExperts
from rollout.engine import Request


class RouteRecorder:
    """It listens to the model inside its `with` block, and only if some request asks for routes."""

    def __init__(self, model: nn.Module, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._routes = {index: bytearray() for index, asked in enumerate(requests) if asked.routes_from is not None}
        self._layers = [part for part in model.modules() if isinstance(part, RoutedExperts)] if self._routes else []
        self._hooks: list[RemovableHandle] = []
        self._chosen: list[Tensor] = []
        self._token_bytes = 0

    def __enter__(self) -> Self:
        self._hooks = [layer.register_forward_pre_hook(self._listen) for layer in self._layers]
        return self

    def __exit__(self, *failure: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _listen(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._chosen.append(inputs[1].to(torch.int16))  # The same bits as uint16, for which torch lacks kernels.

    def note_pass(self, live: Sequence[int], rows: Tensor, width: int) -> None:
        """The model has just read `width` tokens a row, padded on the left. `rows` has each live request's row."""
        if not self._layers:
            return
        chosen = torch.stack(self._chosen, dim=1).unflatten(0, (-1, width)).cpu().numpy()  # [rows, width, layers, k]
        self._chosen.clear()
        self._token_bytes = chosen[0, 0].nbytes
        for index, row in zip(live, rows.tolist(), strict=True):
            if index in self._routes:
                self._routes[index] += chosen[row, -len(self._requests[index].prompt) :].tobytes()

    def routes_of(self, index: int) -> bytes:
        first = self._requests[index].routes_from
        return b"" if first is None else bytes(self._routes[index][first * self._token_bytes :])
