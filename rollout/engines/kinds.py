"""The kinds of engine: what each can do, and how it is made. The driver reads this, so it imports no engine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from nibble.policy.settings import ModelChoice, ModelSpec, Target
    from nibble.rollout.engines.interface import Engine
    from nibble.rollout.engines.sglang.server_setup import ServerSetup
    from nibble.rollout.settings import RolloutSettings

EngineName = Literal["embedded", "sglang"]


@dataclass(frozen=True)
class EngineKind:
    """What callers may know of an engine before there is one. They reach it as `RolloutSettings.kind`."""

    title: str
    make: Callable[[ModelSpec, RolloutSettings, ServerSetup, int], Engine]
    """Its last argument is the length of the longest prompt with its reply."""
    has_server: bool = False
    """Whether it computes in a server, on `rollout.gpus` whole GPUs. If not, in its actor, on at most one."""
    batches_continuously: bool = False
    """Whether it takes requests as they come, from many threads, and can abort them. If not, one thread calls it."""
    memory: Literal["growing", "pooled"] = "growing"
    """Whether its KV cache grows as it is needed, or one pool for it and for adapters is set aside at the start."""
    experts_need_hopper: bool = False
    check: Callable[[ModelChoice, RolloutSettings, bool, int], None] | None = None
    """Refuses, before any load, what it cannot serve. It is told if it will be on a GPU, and the longest episode."""
    unserved_targets: Callable[[ModelChoice], dict[Target, str]] = lambda model: {}
    """The LoRA targets that it cannot apply to a base, each with the cause."""


def _make_embedded(model: ModelSpec, settings: RolloutSettings, setup: ServerSetup, longest: int) -> Engine:
    from nibble.rollout.engines.embedded import EmbeddedEngine

    return EmbeddedEngine(model, settings.cache_gb, longest)


def _make_sglang(model: ModelSpec, settings: RolloutSettings, setup: ServerSetup, longest: int) -> Engine:
    from nibble.rollout.engines.sglang.engine import SglangEngine

    return SglangEngine(model, settings, setup, longest)


def _check_sglang(model: ModelChoice, settings: RolloutSettings, on_gpu: bool, longest: int) -> None:
    from nibble.rollout.engines.sglang.servable import check_servable

    check_servable(model, settings, on_gpu, longest)


def _unserved_by_sglang(model: ModelChoice) -> dict[Target, str]:
    from nibble.rollout.engines.sglang.formats import unserved_targets

    return unserved_targets(model)


ENGINES: dict[EngineName, EngineKind] = {
    "embedded": EngineKind("embedded", _make_embedded),
    "sglang": EngineKind(
        "SGLang",
        _make_sglang,
        has_server=True,
        batches_continuously=True,
        memory="pooled",
        experts_need_hopper=True,
        check=_check_sglang,
        unserved_targets=_unserved_by_sglang,
    ),
}


def make_engine(model: ModelSpec, settings: RolloutSettings, setup: ServerSetup, longest: int) -> Engine:
    return settings.kind.make(model, settings, setup, longest)
