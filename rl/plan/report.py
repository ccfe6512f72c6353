"""A finished plan, as a table, as one line, as JSON, and against what the trainer's GPUs really hold."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from nibble.core.progress import log
from nibble.rl.plan.engines import EngineMemory
from nibble.rl.plan.machine import GB, Machine
from nibble.rl.plan.ranks import CUDA_BYTES, RankMemory
from nibble.trainer.gpu_usage import GpuUsage
from nibble.trainer.parallel.layout import Layout
from nibble.trainer.settings import TrainerSettings

_ROWS = {
    "base_bytes": "base",
    "adapter_bytes": "adapter",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer",
    "activation_bytes": "kept activations",
    "kv_cache_bytes": "KV cache",
    "state_bytes": "recurrent states",
    "selection_bytes": "sparse-attention selections",
    "layer_bytes": "the layer at work *",
    "dispatch_bytes": "  with expert dispatch buffers of",
    "logit_bytes": "chunked logits *",
    "sync_bytes": "sync, save and update buffers *",
    "nccl_bytes": "NCCL communicators",
    "allowance_bytes": "allowance",
    "total_bytes": "total",
}
_ONLY_IF_ANY = ("state_bytes", "selection_bytes", "dispatch_bytes", "nccl_bytes")


@dataclass(frozen=True)
class Phase:
    trainer_bytes: int
    engine_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.trainer_bytes + self.engine_bytes


@dataclass(frozen=True)
class Colocation:
    """What a GPU holds when a trainer rank and engines take turns on it."""

    stepping: Phase
    """The engines have given back what they can."""
    playing: Phase
    """The trainer has given back the memory of its passes, and may sync or save."""

    @property
    def peak_bytes(self) -> int:
        return max(self.stepping.total_bytes, self.playing.total_bytes)


@dataclass(frozen=True)
class Plan:
    machine: Machine
    parameters: int
    settings: TrainerSettings
    trainer: RankMemory
    """The fullest rank."""
    other_recompute_bytes: int
    """The fullest rank's total with `trainer.recompute` the other way."""
    engine: EngineMemory | None
    needed_bytes: int
    """On the fullest GPU, or on a CPU for all actors together."""
    longest_episode: int
    """The largest `trainer.token_budget` that fits. 0 if none does."""
    layouts: tuple[Layout, ...]
    """Some that would fit, if the recipe's does not."""
    cache_tokens: int | None
    """The KV cache that SGLang has room for beside the trainer. None unless it is colocated on a GPU."""
    colocation: Colocation | None
    """Where an engine is on a rank's GPU. SGLang has that cache here, and in `needed_bytes` the least that will do."""
    teacher: EngineMemory | None = None
    """If it has engines of its own."""
    tokens_without_recompute: int | None = None
    """With `trainer.recompute=auto`, the longest pass that keeps its activations."""

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.machine.capacity

    def as_json(self) -> dict[str, Any]:
        def counted(memory: RankMemory | EngineMemory | Phase) -> dict[str, int]:
            return asdict(memory) | {"total_bytes": memory.total_bytes}

        other = "total_without_recompute_bytes" if self.settings.recompute else "total_with_recompute_bytes"
        return {
            "parameters": self.parameters,
            "fits": self.fits,
            "machine": self.machine.name,
            "capacity_bytes": self.machine.capacity,
            "needed_bytes": self.needed_bytes,
            "token_budget": self.settings.token_budget,
            "longest_episode": self.longest_episode,
            "tokens_without_recompute": self.tokens_without_recompute,
            "trainer": counted(self.trainer) | {other: self.other_recompute_bytes},
            "engine": self.engine and counted(self.engine),
            **({"teacher": counted(self.teacher)} if self.teacher else {}),
            "cache_tokens": self.cache_tokens,
            "colocation": self.colocation
            and {"stepping": counted(self.colocation.stepping), "playing": counted(self.colocation.playing)},
            "layouts_that_fit": list(map(asdict, self.layouts)),
        }

    def summary(self) -> str:
        who = "the fullest GPU needs" if self.machine.on_gpu else "all actors together need"
        cache = "" if self.cache_tokens is None else " with the smallest KV cache"
        verdict = "fits" if self.fits else "does not fit"
        return (
            f"at {self.settings.token_budget:,} tokens {who} {self.needed_bytes / GB:,.1f} GB{cache}, "
            f"which {verdict} {self.machine.name} ({self.machine.capacity / GB:,.1f} GB)"
        )

    def table(self) -> str:
        unit, size = ("GB", GB) if self.trainer.total_bytes > 10 * GB else ("MB", GB // 1000)
        columns: dict[str, Any] = {f"trainer rank {self.trainer.rank}": self.trainer}
        columns |= {"engine": self.engine} if self.engine else {}
        columns |= {"teacher": self.teacher} if self.teacher else {}

        def row(label: str, cells: list[str]) -> str:
            return (f"{label:<34}" + "".join(f"{cell:>18}" for cell in cells)).rstrip()

        lines = [f"{self.parameters:,} parameters, with {self.settings.layout}", ""]
        lines.append(row(f"{unit} a {'GPU' if self.machine.on_gpu else 'process'}", list(columns)))
        for key, label in _ROWS.items():
            values = [getattr(memory, key, None) for memory in columns.values()]
            if key in _ONLY_IF_ANY and not any(values):
                continue
            lines.append(row(label, ["" if value is None else f"{value / size:,.1f}" for value in values]))
        other = "without" if self.settings.recompute else "with"
        lines.append(row(f"total {other} recompute", [f"{self.other_recompute_bytes / size:,.1f}"]))
        allowed = "CUDA and fragmentation" if self.machine.on_gpu else "Python, its libraries and fragmentation"
        lines += ["", f"* Never held at the same time. The allowance is for {allowed}.", ""]
        if self.colocation:
            lines.append(row(f"{unit} a GPU, colocated", ["trainer", "engine", "together"]))
            phases = {"the trainer steps": self.colocation.stepping, "the engine plays": self.colocation.playing}
            for label, phase in phases.items():
                parts = (phase.trainer_bytes, phase.engine_bytes, phase.total_bytes)
                lines.append(row(f"while {label}", [f"{part / size:,.1f}" for part in parts]))
            lines.append("")
        if self.cache_tokens:
            whole = self.cache_tokens // self.settings.token_budget
            lines += [f"The KV cache holds {self.cache_tokens:,} tokens, or {whole:,} of the longest episodes.", ""]
        summary = self.summary()
        return "\n".join([*lines, f"{summary[0].upper()}{summary[1:]}.", *self._advice()])

    def _advice(self) -> list[str]:
        longest = self.longest_episode
        lines = [
            f"Episodes fit up to trainer.token_budget={longest}, and no longer at {longest + 1:,} tokens."
            if longest
            else "No episode fits, however short."
        ]
        if self.fits and (kept := self.tokens_without_recompute):
            lines.append(f"Passes of up to {kept:,} tokens have room to run without recompute.")
        if self.fits:
            return lines
        if self.engine and self.cache_tokens and self.engine.state_bytes > self.needed_bytes - self.machine.capacity:
            lines.append("Each running request has recurrent states: lower rollout.sglang.concurrency.")
        if self.engine and self.engine.total_bytes > self.machine.capacity:
            return [*lines, "The engine alone is too large: lower model.layers, or give SGLang more rollout.gpus."]
        if self.teacher and self.teacher.total_bytes > self.machine.capacity:
            return [
                *lines,
                "The teacher alone is too large: set dapo.teacher.engine=sglang, with more dapo.teacher.gpus.",
            ]
        beside = self.colocation.stepping.engine_bytes if self.colocation else 0
        if beside and self.trainer.total_bytes <= self.machine.capacity:
            mend = "rollout.colocate=false" if self.cache_tokens else "more GPUs, and plan.shared=false"
            lines.append(f"With {mend}, each would fit on GPUs of its own.")
        if not self.settings.recompute and self.other_recompute_bytes + beside <= self.machine.capacity:
            lines.append("With trainer.recompute=true, the fullest rank would fit.")
        if not self.layouts:
            return [*lines, "No layout that was tried fits: lower trainer.token_budget or model.layers."]
        return [*lines, "These layouts would fit:", *(f"  {layout}" for layout in self.layouts)]


def log_usage(planned: RankMemory, measure: Callable[[], GpuUsage | None]) -> None:
    if (used := measure()) is None:
        return
    other = CUDA_BYTES + planned.nccl_bytes
    tensors = planned.total_bytes - planned.allowance_bytes - planned.nccl_bytes
    log.info(
        "GPU memory of the fullest trainer rank so far, against the plan for a whole trainer.token_budget:\n"
        f"  tensors at their peak: {used.tensor_bytes / GB:.1f} GB used, {tensors / GB:.1f} planned\n"
        f"  with torch's freed blocks: {used.reserved_bytes / GB:.1f} GB used, "
        f"{(planned.total_bytes - other) / GB:.1f} planned\n"
        f"  CUDA, NCCL and any engine on that GPU: {used.other_bytes / GB:.1f} GB used, "
        f"{other / GB:.1f} planned without an engine"
    )
