"""Reserving a place in the cluster for each trainer rank and each rollout replica."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from policy.errors import InputError

_WAIT_SECONDS = 600  # Long enough for another job to end, or for an autoscaler to add a node.
_SHARED_TRAINER_GPU = 0.51  # Over half, so that no two ranks get one GPU.

log = logging.getLogger("nibble")


@dataclass(frozen=True)
class Slot:
    node: str
    options: dict[str, Any]
    """For Ray's actor."""


@dataclass(frozen=True)
class Placement:
    trainer: list[Slot]
    """By rank. Neighbours, which exchange the most, are on one node."""
    rollouts: list[Slot]
    device: str


@contextmanager
def placement(device: str, ranks: int, replicas: int) -> Iterator[Placement]:
    """`device` is the recipe's `model.device`."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    for_rank, for_replica = _gpu_shares(gpus, ranks, replicas) if device == "cuda" else (0.0, 0.0)
    with _reserved(ranks, for_rank, "PACK") as trainer, _reserved(replicas, for_replica, "SPREAD") as rollouts:
        yield Placement(trainer, rollouts, device)


def _gpu_shares(gpus: int, ranks: int, replicas: int) -> tuple[float, float]:
    if gpus < max(ranks, 1):
        raise InputError(
            f"the run needs {max(ranks, 1)} GPUs, and the cluster has {gpus}: add nodes, lower trainer.ranks, "
            "or set model.device=cpu"
        )
    if gpus >= ranks + replicas:
        return 1.0, 1.0
    log.warning(f"there are {gpus} GPUs for {ranks} trainer ranks and {replicas} engines, so they share them")
    left = 1 - _SHARED_TRAINER_GPU if ranks else 1
    return _SHARED_TRAINER_GPU, math.floor(1000 * left / math.ceil(replicas / gpus)) / 1000


@contextmanager
def _reserved(count: int, gpus: float, strategy: str) -> Iterator[list[Slot]]:
    if not count:
        yield []
        return
    # A bundle must ask for something. Asking for a core would keep four ranks off a machine that has two.
    group = placement_group([{"GPU": gpus} if gpus else {"memory": 1.0}] * count, strategy)
    try:
        if not group.wait(_WAIT_SECONDS):
            raise InputError(
                f"the cluster had no room for {count} actors in {_WAIT_SECONDS} s: free its GPUs, or add nodes"
            )
        nodes = placement_group_table(group)["bundles_to_node_id"]
        yield [
            Slot(
                nodes[bundle],
                {"num_gpus": gpus, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)},
            )
            for bundle in sorted(nodes, key=lambda bundle: (nodes[bundle], bundle))
        ]
    finally:
        remove_placement_group(group)
