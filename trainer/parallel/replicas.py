"""Which ranks hold the same LoRA factor. Each sees only some of its inputs, so their gradients must be summed."""

from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from torch import nn

from nibble.policy.lora.adapter import Adapter


def mark_factors(adapter: Adapter) -> None:
    """Set the attributes by which Megatron reduces gradients, and counts each weight once in their norm."""
    factor: Any
    for name, factor in adapter.parameters().items():
        shape = adapter.shapes[name]
        is_cut = factor.shape[-2:] != shape[-2:]
        # What all experts share is on every rank of the stage, just as a norm's weight is.
        is_per_expert = len(shape) == 3 and (shape[0] > 1 or is_cut)
        factor.allreduce = not is_per_expert  # Over the data-parallel ranks, or else over the experts' own.
        factor.tensor_model_parallel = is_cut
        factor.sequence_parallel = not (is_cut or is_per_expert)  # Summed over the tensor-parallel ranks too.


def sum_over_expert_tensor_ranks(factors: list[nn.Parameter]) -> None:
    """The one sum that Megatron has no attribute for."""
    factor: Any
    if parallel_state.get_expert_tensor_parallel_world_size() > 1:
        for factor in factors:
            if not (factor.allreduce or factor.tensor_model_parallel):
                dist.all_reduce(factor.main_grad, group=parallel_state.get_expert_tensor_parallel_group())


def is_first_copy(factor: Any) -> bool:
    """Among the tensor-parallel, or expert-tensor-parallel, ranks that hold it."""
    if factor.tensor_model_parallel:
        return True
    if factor.allreduce:
        return parallel_state.get_tensor_model_parallel_rank() == 0
    return parallel_state.get_expert_tensor_parallel_rank() == 0
