"""Sending each token to the ranks that hold its experts, and bringing the results back."""

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from nibble.policy.layers.experts import RoutedExperts


class DispatchedExperts(nn.Module):
    """Stands in for transformers' experts module. `routed` holds this rank's share of them."""

    def __init__(self, routed: RoutedExperts, config: TransformerConfig) -> None:
        super().__init__()
        self.routed, self._experts = routed, config.num_moe_experts
        first = routed.num_experts * parallel_state.get_expert_model_parallel_rank()
        own = list(range(first, first + routed.num_experts))
        self._dispatcher = MoEAlltoAllTokenDispatcher(len(own), own, config, get_default_pg_collection())

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are `[tokens, top_k]`."""
        zeros, dispatcher = hidden.new_zeros(len(hidden), self._experts, dtype=torch.float32), self._dispatcher
        is_chosen, for_each_expert = zeros.bool().scatter_(1, chosen, True), zeros.scatter(1, chosen, weights.float())
        rows, row_weights = dispatcher.dispatch_preprocess(hidden, is_chosen, for_each_expert)
        if dispatcher.ep_size * dispatcher.tp_size == 1:  # They are sorted, and Megatron would copy them twice more.
            return dispatcher.combine_postprocess(self.routed.run_sorted(rows, is_chosen.sum(0).tolist(), row_weights))
        rows, row_weights = dispatcher.token_dispatch(rows, row_weights)
        rows, counts, row_weights = dispatcher.dispatch_postprocess(rows, row_weights)
        rows = self.routed.run_sorted(rows, counts.tolist(), row_weights)
        return dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(rows)))
