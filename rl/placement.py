"""Reserving a place in the cluster for each trainer rank and each rollout replica."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
    borrowed_gpus: tuple[str, ...] = ()
    """GPUs that it uses although Ray has given them to the trainer."""


@dataclass(frozen=True)
class Placement:
    trainer: list[Slot]
    """By rank. Neighbours, which exchange the most, are on one node."""
    rollouts: list[Slot]
    device: str


@contextmanager
def placement(device: str, ranks: int, replicas: int, server_gpus: int | None = None) -> Iterator[Placement]:
    """`device` is the recipe's `model.device`. Each replica has `server_gpus` to itself, or None if it is embedded."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    if device != "cuda":
        for_rank, for_replica = 0.0, 0.0
    elif server_gpus is None:
        for_rank, for_replica = _gpu_shares(gpus, ranks, replicas)
    else:
        _check_room_for_servers(gpus, ranks, replicas, server_gpus)
        for_rank, for_replica = 1.0, server_gpus
    with ExitStack() as stack:
        # Servers choose first, as each needs its GPUs on one node, and ranks can take what is left.
        servers = stack.enter_context(_reserved(replicas if server_gpus else 0, for_replica, "PACK"))
        trainer = stack.enter_context(_reserved(ranks, for_rank, "PACK"))
        yield Placement(trainer, servers or stack.enter_context(_reserved(replicas, for_replica, "SPREAD")), device)


def beside_trainer(ranks: Sequence[Slot], gpus: Sequence[Sequence[str]], replicas: int, each: int) -> list[Slot]:
    """For colocated servers: each on the `gpus` of `each` neighbouring ranks of one node."""
    nodes = itertools.groupby(zip(ranks, gpus, strict=True), lambda pair: pair[0].node)
    blocks = [
        block for _, pairs in nodes for block in itertools.batched(pairs, each, strict=False) if len(block) == each
    ]
    if len(blocks) < replicas:
        raise InputError(
            f"the trainer's nodes have room for {len(blocks)} colocated engines of {each} GPUs, not {replicas}: "
            "lower rollout.gpus or rollout.replicas"
        )
    return [
        Slot(block[0][0].node, block[0][0].options | {"num_gpus": 0}, tuple(gpu for _, own in block for gpu in own))
        for block in blocks[:replicas]
    ]


def _check_room_for_servers(gpus: int, ranks: int, replicas: int, each: int) -> None:
    if gpus < ranks + replicas * each:
        raise InputError(
            f"the run needs {ranks} GPUs for the trainer and {replicas * each} for SGLang, and the cluster has {gpus}: "
            + ("add nodes, or set rollout.colocate=true" if ranks and each else "add nodes")
        )
    if each > (most := max(int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"])):
        raise InputError(f"rollout.gpus is {each}, and no node has more than {most}: lower it")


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
