"""Reserving a place in the cluster for each trainer rank and each rollout replica."""

import itertools
import logging
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from policy.errors import InputError

WAIT_VARIABLE = "NIBBLE_WAIT_SECONDS"
_WAIT_SECONDS = 600  # Long enough for another job to end, or for an autoscaler to add a node.
_PROMPT_SECONDS = 3  # A cluster that has room grants it well within this.
_SHARED_TRAINER_GPU = 0.51  # Over half, so that no two ranks get one GPU.

log = logging.getLogger("nibble")


@dataclass(frozen=True)
class Slot:
    node: str
    options: dict[str, Any]
    """For Ray's actor."""
    borrowed_gpus: tuple[str, ...] = ()
    """GPUs that it uses although Ray has given them to the trainer."""
    threads: int = 1
    """For torch."""

    @property
    def shares_gpu(self) -> bool:
        """Whether Ray has given it only part of one."""
        return 0 < self.options["num_gpus"] < 1


@dataclass(frozen=True)
class Placement:
    trainer: list[Slot]
    """By rank. Neighbours, which exchange the most, are on one node."""
    rollouts: list[Slot]
    device: str


@contextmanager
def placement(device: str, ranks: int, replicas: int, server_gpus: int | None = None) -> Iterator[Placement]:
    """`device` is the recipe's `model.device`. Each replica has `server_gpus` to itself, or None if it is embedded."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpus = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes}
    # Autoscalers, and KubeRay, name the group of each node that they start.
    may_grow = WAIT_VARIABLE in os.environ or any("ray.io/node-group" in node["Labels"] for node in nodes)
    if device == "auto":
        device = "cuda" if any(gpus.values()) else "cpu"
        if device == "cpu" and may_grow:
            log.warning("the cluster has no GPU now, so the run uses CPUs: set model.device=cuda to wait for GPUs")
    with ExitStack() as stack:
        if device != "cuda":
            yield Placement(*_on_cpus(stack, nodes, ranks, replicas), device)
            return
        if server_gpus is None:
            for_rank, for_replica = _gpu_shares(sum(gpus.values()), ranks, replicas, may_grow)
        else:
            if not may_grow:
                _check_room_for_servers(gpus.values(), ranks, replicas, server_gpus)
            for_rank, for_replica = 1.0, server_gpus
        if server_gpus:  # Servers choose first, as each needs its GPUs on one node, and ranks can take what is left.
            engines = _reserve(stack, "SGLang servers", replicas, for_replica, "PACK")
            trainer = _reserve(stack, "trainer ranks", ranks, for_rank, "PACK", _apart(engines, gpus, ranks))
        else:
            trainer = _reserve(stack, "trainer ranks", ranks, for_rank, "PACK")
            engines = _reserve(stack, "engines", replicas, for_replica, "SPREAD", _apart(trainer, gpus, replicas))
        yield Placement(trainer, engines, device)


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


def _on_cpus(stack: ExitStack, nodes: list[dict[str, Any]], ranks: int, replicas: int) -> tuple[list[Slot], list[Slot]]:
    """A node that offers no CPU, as a head often does, is left alone if there is another."""
    idle = {node["NodeID"] for node in nodes if not node["Resources"].get("CPU")}
    idle = idle if len(idle) < len(nodes) else set()
    trainer = _reserve(stack, "trainer ranks", ranks, 0, "PACK", idle)
    usable = sorted({node["NodeID"] for node in nodes} - idle)
    others = [node for node in usable if all(slot.node != node for slot in trainer)] or usable
    # Soft, so that an engine whose node is lost starts again on another. Ray heeds that only if it asks for something.
    options = {"num_gpus": 0, "memory": 1}
    return trainer, [
        Slot(node, options | {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)})
        for node in itertools.islice(itertools.cycle(others), replicas)
    ]


def _apart(placed: Sequence[Slot], gpus: dict[str, int], needed: int) -> set[str]:
    """The nodes of `placed`, if the others have the GPUs that are `needed`."""
    taken = {slot.node for slot in placed}
    return taken if sum(count for node, count in gpus.items() if node not in taken) >= needed else set()


def _check_room_for_servers(gpus: Collection[int], ranks: int, replicas: int, each: int) -> None:
    """`gpus` is by node."""
    if sum(gpus) < ranks + replicas * each:
        raise InputError(
            f"the run needs {ranks} GPUs for the trainer and {replicas * each} for SGLang, and the cluster has "
            f"{sum(gpus)}: " + ("add nodes, or set rollout.colocate=true" if ranks and each else "add nodes")
        )
    if each > max(gpus):
        raise InputError(f"rollout.gpus is {each}, and no node has more than {max(gpus)}: lower it")
    if each and (room := sum(count // each for count in gpus)) < replicas:
        raise InputError(
            f"a server's {each} GPUs must be on one node, so the cluster has room for {room} servers, not {replicas}: "
            "add nodes, or lower rollout.gpus or rollout.replicas"
        )


def _gpu_shares(gpus: int, ranks: int, replicas: int, may_grow: bool) -> tuple[float, float]:
    is_too_small = gpus < max(ranks, 1)
    if is_too_small and not may_grow:
        raise InputError(
            f"the run needs {max(ranks, 1)} GPUs, and the cluster has {gpus}: add nodes, lower trainer.ranks, "
            "or set model.device=cpu"
        )
    if is_too_small or gpus >= ranks + replicas:
        return 1.0, 1.0
    log.warning(
        f"there are {gpus} GPUs for {ranks} trainer ranks and {replicas} engines, so they share them. "
        "A plan for a named plan.gpu counts that only with plan.shared=true"
    )
    left = 1 - _SHARED_TRAINER_GPU if ranks else 1
    return _SHARED_TRAINER_GPU, math.floor(1000 * left / math.ceil(replicas / gpus)) / 1000


def _reserve(
    stack: ExitStack, what: str, count: int, gpus: float, strategy: str, avoided: Collection[str] = ()
) -> list[Slot]:
    """Keeps off the `avoided` nodes, unless that would mean waiting."""
    if not count:
        return []
    seconds = _wait_seconds()
    # A bundle must ask for something. Asking for a core would keep four ranks off a machine that has two.
    bundles = [{"GPU": gpus} if gpus else {"memory": 1.0}] * count
    selectors = [{"ray.io/node-id": f"!in({','.join(avoided)})"}] * count if avoided else None
    with ExitStack() as attempt:
        group = placement_group(bundles, strategy, bundle_label_selector=selectors)
        attempt.callback(remove_placement_group, group)
        if not group.wait(_PROMPT_SECONDS):
            if avoided:
                attempt.close()
                return _reserve(stack, what, count, gpus, strategy)
            wanted = f"room for {count} {what}" + (f" of {gpus:g} GPUs each" if gpus else "")
            log.info(f"waiting up to {seconds} s for the cluster to have {wanted}: {_free_gpus()}")
            if not group.wait(seconds):
                raise InputError(
                    f"the cluster had no {wanted} in {seconds} s, and {_free_gpus()}: "
                    f"free its GPUs, add nodes, or raise {WAIT_VARIABLE}"
                )
        stack.push(attempt.pop_all())
    nodes = placement_group_table(group)["bundles_to_node_id"]
    return [
        Slot(nodes[bundle], {"num_gpus": gpus, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)})
        for bundle in sorted(nodes, key=lambda bundle: (nodes[bundle], bundle))
    ]


def _free_gpus() -> str:
    return f"{ray.available_resources().get('GPU', 0):g} of its {ray.cluster_resources().get('GPU', 0):g} GPUs are free"


def _wait_seconds() -> int:
    text = os.environ.get(WAIT_VARIABLE, str(_WAIT_SECONDS))
    if not (text.isdecimal() and 0 < int(text) < 10**7):
        raise InputError(f"{WAIT_VARIABLE} is {text!r}: give a whole number of seconds, from 1 to 9999999")
    return int(text)
