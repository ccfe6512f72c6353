"""Setting up torch.distributed and Megatron's groups for this process."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state as groups
from megatron.core.tensor_parallel.random import initialize_rng_tracker

from policy.errors import CheckFailed
from trainer.layout import Layout, Peers, Place
from trainer.megatron_patches import patch_for_cpu, patch_router

_TIMEOUT_MINUTES = 120  # One rank may wait for another to load its share of the base.


def join(layout: Layout, peers: Peers | None, device: torch.device) -> None:
    """A process joins once. It may take another layout of as many ranks later."""
    if not dist.is_initialized():
        if peers is None or peers.on_one_node:  # Even a group of one listens, by default on the host's address.
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=dist.FileStore(str(peers.meeting_file), layout.ranks) if peers else dist.HashStore(),
            rank=peers.rank if peers else 0,
            world_size=layout.ranks if peers else 1,
            timeout=timedelta(minutes=_TIMEOUT_MINUTES),
            device_id=device if device.type == "cuda" else None,
        )
    patch_router()
    if device.type == "cpu":
        patch_for_cpu()
    if not groups.model_parallel_is_initialized() or _current_layout() != layout:
        groups.destroy_model_parallel()
        groups.initialize_model_parallel(
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
            distributed_timeout_minutes=_TIMEOUT_MINUTES,
            create_gloo_process_groups=False,
        )
        initialize_rng_tracker(inference_rng_tracker=True, force_reset=True)  # No pass draws a random number.
    # Each rank reads its share by our order. Under another, it would compute with its neighbour's experts.
    if (_current_layout(), _current_place()) != (layout, layout.place(dist.get_rank())):
        raise CheckFailed(
            f"Megatron puts rank {dist.get_rank()} at {_current_place()} of {_current_layout()}, not {layout}"
        )


def _current_layout() -> Layout:
    return Layout(
        dist.get_world_size(),
        groups.get_tensor_model_parallel_world_size(),
        groups.get_pipeline_model_parallel_world_size(),
        groups.get_expert_model_parallel_world_size(),
        groups.get_expert_tensor_parallel_world_size(),
    )


def _current_place() -> Place:
    return Place(
        tp=groups.get_tensor_model_parallel_rank(),
        dp=groups.get_data_parallel_rank(),
        pp=groups.get_pipeline_model_parallel_rank(),
        etp=groups.get_expert_tensor_parallel_rank(),
        ep=groups.get_expert_model_parallel_rank(),
        edp=groups.get_expert_data_parallel_rank(),
    )


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(tensor)
    return tensor
