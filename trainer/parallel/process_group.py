"""Setting up torch.distributed and Megatron's groups for this process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state as groups

from nibble.core.errors import CheckFailed
from nibble.policy.layers.stripes import Stripes
from nibble.trainer.parallel.layout import Layout, Peers, Place
from nibble.trainer.parallel.megatron_patches import has_lazy_nccl_option, patch_for

# How long a rank waits in a collective. The longest healthy wait is for another pipeline stage's pass over one pack,
# which can take a CPU an hour. gloo needs no timeout to notice a dead rank.
COMPUTE_MINUTES: dict[str, float] = {"nccl": 15, "gloo": 120}
STORAGE_MINUTES = 120


def join(layout: Layout, peers: Peers | None, device: torch.device) -> None:
    """A process joins once. It may take another layout of as many ranks later."""
    if not dist.is_initialized():
        if peers is None or peers.on_one_node:  # Even a group of one listens, by default on the host's address.
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        store = dist.FileStore(str(peers.meeting_file), layout.ranks) if peers else dist.HashStore()
        store.set_timeout(timedelta(minutes=STORAGE_MINUTES))  # Ranks meet there again for each lazy communicator.
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=peers.rank if peers else 0,
            world_size=layout.ranks if peers else 1,
            timeout=timedelta(minutes=STORAGE_MINUTES),  # Until `wait_until_all_have_loaded`.
            device_id=device if device.type == "cuda" and has_lazy_nccl_option() else None,
        )
    patch_for(device)
    if not groups.model_parallel_is_initialized() or _current_layout() != layout:
        groups.destroy_model_parallel()
        groups.initialize_model_parallel(
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
            distributed_timeout_minutes=_compute_minutes(),
            create_gloo_process_groups=False,
        )
        if device.type == "cuda" and layout.pp > 1:
            # A communicator is made by all of a group's ranks at once, but stages exchange only in pairs.
            dist.all_reduce(torch.zeros(1, device=device), group=groups.get_pipeline_model_parallel_group())
    # Each rank reads its share by our order. Under another, it would compute with its neighbour's experts.
    if (_current_layout(), _current_place()) != (layout, layout.place(dist.get_rank())):
        raise CheckFailed(
            f"Megatron puts rank {dist.get_rank()} at {_current_place()} of {_current_layout()}, not {layout}"
        )


@contextmanager
def waiting_for_storage() -> Iterator[None]:
    """Within it, a collective of all ranks may wait for one that reads or writes."""
    everyone = dist.distributed_c10d._get_default_group()
    everyone.set_timeout(timedelta(minutes=STORAGE_MINUTES))
    try:
        yield
    finally:  # A collective that NCCL has only queued keeps the timeout that it was given.
        everyone.set_timeout(timedelta(minutes=_compute_minutes()))


@waiting_for_storage()
def wait_until_all_have_loaded(device: torch.device) -> None:
    sum_over_ranks(torch.zeros(1, device=device)).item()


def _compute_minutes() -> float:
    return COMPUTE_MINUTES["nccl" if dist.get_backend() == "nccl" else "gloo"]


def _current_layout() -> Layout:
    return Layout(
        dist.get_world_size(),
        groups.get_tensor_model_parallel_world_size(),
        groups.get_pipeline_model_parallel_world_size(),
        groups.get_expert_model_parallel_world_size(),
        groups.get_expert_tensor_parallel_world_size(),
        groups.get_context_parallel_world_size(),
    )


def _current_place() -> Place:
    return Place(
        tp=groups.get_tensor_model_parallel_rank(),
        cp=groups.get_context_parallel_rank(),
        dp=groups.get_data_parallel_rank(),
        pp=groups.get_pipeline_model_parallel_rank(),
        etp=groups.get_expert_tensor_parallel_rank(),
        ep=groups.get_expert_model_parallel_rank(),
        edp=groups.get_expert_data_parallel_rank(),
    )


def stripes() -> tuple[Stripes, Stripes]:
    """Of the context-parallel ranks, and of the tensor-parallel ones."""
    context, tensor = groups.get_context_parallel_group(), groups.get_tensor_model_parallel_group()
    return Stripes(context, context.rank(), context.size()), Stripes(tensor, tensor.rank(), tensor.size())


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(tensor)
    return tensor
