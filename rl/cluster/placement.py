"""Reserving a place in the cluster, and a share of its node's cores, for each trainer rank and each rollout replica."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray._private.utils import get_num_cpus
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from nibble.core.errors import InputError
from nibble.core.progress import log
from nibble.rl.cluster.connection import is_ray_job
from nibble.rollout.settings import RolloutSettings

WAIT_VARIABLE = "NIBBLE_WAIT_SECONDS"
_THREADS_VARIABLE = "OMP_NUM_THREADS"
_WAIT_SECONDS = 600  # Long enough for another job to end, or for an autoscaler to add a node.
_PROMPT_SECONDS = 3  # A cluster that has room grants it well within this.
_SHARED_TRAINER_GPU = 0.51  # Over half, so that no two ranks get one GPU.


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
    teachers: list[Slot] = field(default_factory=list)


@contextmanager
def placement(
    device: str, ranks: int, replicas: int, server_gpus: int | None = None, teacher: RolloutSettings | None = None
) -> Iterator[Placement]:
    """`device` is the recipe's `model.device`. Each replica has `server_gpus` to itself, or None if it is embedded.

    A `teacher`'s engines have GPUs of their own, unless they and the replicas are all embedded.
    """
    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpus = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes}
    # Autoscalers, and KubeRay, name the group of each node that they start.
    may_grow = WAIT_VARIABLE in os.environ or any("ray.io/node-group" in node["Labels"] for node in nodes)
    if device == "auto":
        device = "cuda" if any(gpus.values()) else "cpu"
        if device == "cpu" and may_grow:
            log.warning("the cluster has no GPU now, so the run uses CPUs: set model.device=cuda to wait for GPUs")
    with ExitStack() as stack:
        wanted, teachers = replicas, list[Slot]()
        if teacher and device == "cuda" and (teacher.kind.has_server or server_gpus is not None):
            others = ranks + replicas * (server_gpus or 0)
            teachers = _for_teacher(stack, gpus, teacher, None if may_grow else others)
        elif teacher:
            replicas += teacher.replicas
        if device != "cuda":
            trainer, engines = _on_cpus(stack, nodes, ranks, replicas)
            yield Placement(trainer, engines[:wanted], device, engines[wanted:])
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
        yield Placement(trainer, engines[:wanted], device, teachers + engines[wanted:])


def _for_teacher(stack: ExitStack, gpus: dict[str, int], teacher: RolloutSettings, others: int | None) -> list[Slot]:
    """Takes theirs out of `gpus`, which is by node. The rest of the run needs `others`, or None if it can wait."""
    needed, room = teacher.replicas * teacher.gpus, sum(count // teacher.gpus for count in gpus.values())
    if others is not None and (room < teacher.replicas or sum(gpus.values()) < needed + others):
        raise InputError(
            f"the teacher needs {teacher.replicas} x {teacher.gpus} GPUs of its own, each engine's on one node, beside "
            f"{others} for the rest of the run, and the nodes have {sorted(gpus.values())}: add nodes, or lower "
            "dapo.teacher.gpus or dapo.teacher.replicas"
        )
    slots = _reserve(stack, "teacher engines", teacher.replicas, teacher.gpus, "PACK")
    for slot in slots:
        gpus[slot.node] = max(gpus.get(slot.node, 0) - teacher.gpus, 0)
    return slots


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


def with_threads(places: Placement, settings: RolloutSettings) -> Placement:
    """Shares each node's cores among the actors that compute on it at the same time."""
    # Our private cluster lists no CPU. Ray's count heeds a container's limit, and Python's the affinity.
    own = min(int(get_num_cpus(override_docker_cpu_warning=True)), os.process_cpu_count() or 1)
    cores = {node["NodeID"]: int(node["Resources"].get("CPU", own)) for node in ray.nodes()}
    return shared_cores(places, settings, cores, asked_threads())


def shared_cores(places: Placement, settings: RolloutSettings, cores: dict[str, int], asked: int | None) -> Placement:
    """`cores` is by node. An actor that computes on a GPU, or only talks to a server, needs one thread."""
    ranks, engines = (Counter(slot.node for slot in slots) for slots in (places.trainer, places.rollouts))
    teachers = Counter(slot.node for slot in places.teachers)
    if settings.overlap:
        teachers += engines
        ranks = engines = ranks + engines
    on_cpu = places.device == "cpu"

    def shared(slots: list[Slot], busy: Counter[str], computes: bool) -> list[Slot]:
        return [replace(s, threads=asked or max(1, computes * cores[s.node] // busy[s.node])) for s in slots]

    trainer = shared(places.trainer, ranks, on_cpu)
    rollouts = shared(places.rollouts, engines, on_cpu and not settings.kind.has_server)
    return Placement(trainer, rollouts, places.device, shared(places.teachers, teachers, on_cpu))


def asked_threads() -> int | None:
    # A job's driver inherits the 1 that Ray sets for its supervisor.
    text = (ray.get_runtime_context().runtime_env.env_vars() if is_ray_job() else os.environ).get(_THREADS_VARIABLE)
    if text and not (text.isdecimal() and int(text)):
        raise InputError(f"{_THREADS_VARIABLE} is {text!r}: give the number of threads for each actor, or unset it")
    return int(text) if text else None
