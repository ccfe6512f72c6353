"""Setting up torch.distributed and Megatron's groups for this process."""

import os

import torch.distributed
from megatron.core import parallel_state

from trainer.megatron_patches import patch_for_cpu


def join_single_rank() -> None:
    if parallel_state.model_parallel_is_initialized():
        return
    patch_for_cpu()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # Even a group of one listens, by default on the host's address.
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
