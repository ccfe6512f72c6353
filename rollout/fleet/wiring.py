"""Showing, once at start-up, that the engines compute what the trainer computes.

The engines sample a few replies, and the trainer scores them: first with no adapter, and then with a canary, which is
a random adapter on one kind of projection alone.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from nibble.core.errors import CheckFailed
from nibble.core.messages import Ids, Sample
from nibble.core.seeds import derive_seed
from nibble.policy.settings import Target
from nibble.rollout.engines.interface import EngineDown
from nibble.rollout.fleet.agreement import gap_limit, likely_causes
from nibble.rollout.fleet.interface import AdapterSource, Replica
from nibble.rollout.fleet.probes import Probe
from nibble.rollout.fleet.replicas import Fleet
from nibble.rollout.settings import RolloutSettings

_DRAWS = 4
"""Rounding can spoil a draw, as when two experts tie or a canary is badly sized. A fault spoils them all."""
_AIM, _AIM_IN_GAPS = 2.0, 12.0
"""How far a canary should move log-probabilities. Far less is lost in rounding, and far more brings chaos."""
_BF16_SHARE, _FP32_SHARE = 0.5, 0.04
"""How much an engine may be off, as a share of what halving the canary changes."""

Room = AbstractContextManager[None]

log = logging.getLogger("nibble")


@dataclass(frozen=True)
class _Gap:
    """The largest mean distance from the trainer's log-probabilities, among the engines and their two phases."""

    size: float
    engine: str
    phase: str


class WiringCheck:
    """Compares the engines' log-probabilities with the trainer's."""

    def __init__(
        self,
        fleet: Fleet[Replica],
        trainer: AdapterSource,
        settings: RolloutSettings,
        is_bf16: bool,
        room: Callable[[], Room],
    ) -> None:
        """Within `room()`, the trainer has the memory for a pass, even if it shares its GPUs."""
        self._room = room
        self._fleet, self._trainer, self._settings, self._is_bf16 = fleet, trainer, settings, is_bf16
        self._prompts = fleet.on_one(lambda replica: replica.probe_prompts())
        self._aim = _AIM

    def prove(self, targets: Sequence[Target], sync: Callable[[str], object]) -> None:
        """`sync` gives the engines the trainer's adapter, under a name. That adapter is replaced by a canary."""
        gap = self.check_agreement(None)
        if self._prompts.long:
            gap = max(gap, self.check_agreement(None, is_long=True))
        log.info(f"on tokens that the base sampled, the engines are {gap:.1g} from the trainer. Canaries follow")
        self._aim = max(_AIM, _AIM_IN_GAPS * gap)
        for target, projection in self._trainer.projections():
            if target and target in targets:
                self._check_canary(target, projection, self._prompts.openings, sync)
        for target in targets if self._prompts.long else ():
            self._check_canary(target, None, self._prompts.long, sync)

    def check_agreement(self, adapter: str | None, is_long: bool = False) -> float:
        """`adapter` is the one that the trainer has, or None for the base."""
        prompts = self._prompts.long if is_long else self._prompts.short
        limit = gap_limit(self._settings, self._is_bf16)
        for draw in range(_DRAWS):
            probes = self._probe(prompts, draw, adapter)
            if not probes:  # A restart is under way, and the sync after it brings this check again.
                return 0.0
            if (gap := _largest_gap(probes, *self._scores(probes, 1.0 if adapter else 0.0))).size <= limit:
                return gap.size
        raise CheckFailed(
            f"{gap.engine}: with {f'adapter {adapter}' if adapter else 'no adapter'}, in {gap.phase} after a prompt of "
            f"{len(prompts[0])} tokens, the engine's log-probabilities are {gap.size:.2g} from the trainer's, and "
            f"rollout.max_gap allows {limit:g}. {likely_causes(self._settings, is_long)}"
        )

    def _check_canary(
        self, target: Target, projection: str | None, prompts: list[Ids], sync: Callable[[str], object]
    ) -> None:
        """An engine that halves the canary is off by the yardstick, and one that skips it by more, at any size."""
        name = f"canary-{target}-{projection or 'long'}"
        size, share, tried = 1.0, _BF16_SHARE if self._is_bf16 else _FP32_SHARE, []
        for draw in range(_DRAWS):
            self._trainer.load_canary((target,), projection, size)
            sync(name)
            probes = self._probe(prompts, draw, name)
            if self._fleet.last_loss:  # Restarted, it would serve without having passed every canary.
                raise EngineDown(f"{self._fleet.last_loss}\nThat was while it was tried with {name}")
            whole, halved = self._scores(probes, 1.0, 0.5)
            gap, yardstick = _largest_gap(probes, whole), _distance(whole, halved)
            log.debug(f"{name} of size {size:.2g}: {gap}, and halving it makes {yardstick:.2g}")
            if gap.size < share * yardstick:
                return
            tried.append(f"{gap.size:.2g} against {yardstick:.2g}")
            effect = _distance(whole, *self._scores(probes, 0.0))
            size *= min(self._aim / max(effect, 1e-9), 8) ** 0.8  # The effect grows faster than the size.
        where = f"{projection} in {target}" if projection else f"{target}, after {len(prompts[0])} tokens,"
        raise CheckFailed(
            f"{gap.engine}: in {gap.phase}, the engine does not apply LoRA to {where} as the trainer does. It may be "
            f"off by {share:.0%} of what halving a canary changes, and at {_DRAWS} sizes it was off by "
            f"{', '.join(tried)}: check the engine's LoRA flags, or leave {target} out of model.lora.targets"
        )

    def _probe(self, prompts: list[Ids], draw: int, adapter: str | None) -> dict[str, Probe]:
        seed = derive_seed("probe", draw)
        return dict(self._fleet.on_all(lambda replica: (replica.name, replica.probe(prompts, seed, adapter))))

    def _scores(self, probes: dict[str, Probe], *scales: float) -> list[list[float]]:
        samples: list[Sample] = [one for probe in probes.values() for phase in probe.values() for one in phase]
        with self._room():
            return [self._trainer.scaled_logprobs(samples, scale) for scale in scales]


def _largest_gap(probes: dict[str, Probe], scores: list[float]) -> _Gap:
    gaps, trainers = [], iter(scores)
    for engine, probe in probes.items():
        for phase, samples in probe.items():
            engines = [logprob for sample in samples for logprob in sample.engine_logprobs]
            gaps.append(_Gap(_distance(engines, list(islice(trainers, len(engines)))), engine, phase))
    return max(gaps, key=lambda gap: gap.size)


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    mean = fmean(abs(one - other) for one, other in zip(first, second, strict=True))
    if not math.isfinite(mean):
        raise CheckFailed(
            "at start-up, log-probabilities are not finite: check model.base, and try model.matmul=portable"
        )
    return mean
