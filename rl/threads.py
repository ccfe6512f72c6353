"""Sharing each node's cores among the actors that compute on it at the same time."""

import os
from collections import Counter
from dataclasses import replace

import ray
from ray._private.utils import get_num_cpus

from policy.errors import InputError
from rl.cluster import is_ray_job
from rl.placement import Placement, Slot
from rollout.settings import RolloutSettings

_VARIABLE = "OMP_NUM_THREADS"


def with_threads(places: Placement, settings: RolloutSettings) -> Placement:
    # Our private cluster lists no CPU. Ray's count heeds a container's limit, and Python's the affinity.
    own = min(int(get_num_cpus(override_docker_cpu_warning=True)), os.process_cpu_count() or 1)
    cores = {node["NodeID"]: int(node["Resources"].get("CPU", own)) for node in ray.nodes()}
    return shared_cores(places, settings, cores, asked_threads())


def shared_cores(places: Placement, settings: RolloutSettings, cores: dict[str, int], asked: int | None) -> Placement:
    """`cores` is by node. An actor that computes on a GPU, or only talks to a server, needs one thread."""
    ranks, engines = (Counter(slot.node for slot in slots) for slots in (places.trainer, places.rollouts))
    if settings.overlap:
        ranks = engines = ranks + engines
    on_cpu = places.device == "cpu"

    def shared(slots: list[Slot], busy: Counter[str], computes: bool) -> list[Slot]:
        return [replace(s, threads=asked or max(1, computes * cores[s.node] // busy[s.node])) for s in slots]

    trainer = shared(places.trainer, ranks, on_cpu)
    return Placement(trainer, shared(places.rollouts, engines, on_cpu and settings.engine == "embedded"), places.device)


def asked_threads() -> int | None:
    # A job's driver inherits the 1 that Ray sets for its supervisor.
    text = (ray.get_runtime_context().runtime_env.env_vars() if is_ray_job() else os.environ).get(_VARIABLE)
    if text and not (text.isdecimal() and int(text)):
        raise InputError(f"{_VARIABLE} is {text!r}: give the number of threads for each actor, or unset it")
    return int(text) if text else None
