"""Proving that an engine applies the trainer's adapter."""

from collections.abc import Buffer, Iterable
from dataclasses import dataclass, replace

import numpy as np

from policy.errors import CheckFailed
from policy.messages import AdapterVersion, Probe
from rollout.engine import Engine

# All are for absolute differences of log-probabilities.
_NOISE_MARGIN, _EFFECT_MARGIN, _FLOOR = 4.0, 0.02, 1e-5
_BF16_NOISE = 0.02  # One token that takes another expert adds this much, even where none did as the noise was measured.


@dataclass(frozen=True)
class SyncReport:
    effect: float
    """How far the adapter moves the probe in the trainer."""
    tolerance: float
    """How far the engine was allowed to differ from that, given the measured noise."""
    error: float = 0.0
    """How far it did."""
    is_broad: bool = False
    """Whether most tokens were off."""
    doubt: str | None = None
    """What the first probe found, if it took the second to pass."""

    @property
    def is_conclusive(self) -> bool:
        """Whether the probe would have caught an engine that ignores the adapter."""
        return self.effect > self.tolerance


def max_gap(is_bf16: bool) -> float:
    """Between an honest engine and the trainer."""
    return 0.3 if is_bf16 else 0.02


class Prover:
    """Loads versions into one engine, and remembers how it scored each."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # By the hash of the engine's scores: what it was serving, its checksum, and the trainer's scores of that.
        self._scored: dict[int, tuple[str, str, np.ndarray]] = {}
        self._jitter = 0.0

    def load_and_prove(self, version: AdapterVersion, shards: Iterable[Buffer]) -> SyncReport:
        checksum = self._engine.load_adapter(version.name, shards)
        if checksum != version.checksum:
            raise CheckFailed(
                f"adapter {version.name} has checksum {version.checksum[:12]} in the trainer, "
                f"but {checksum[:12]} in the engine"
            )
        base, adapted = self._scores(version.name, version.probe)
        self._check_is_new(version, base, adapted)
        first = None
        try:
            return _passed(version.name, first := self._compare(version.probe, base, adapted))
        except CheckFailed as failure:
            # Now and then two experts or keys tie to the last bit, and each side takes another. No two probes do.
            spare = version.spare_probe
            second = _passed(version.name, self._compare(spare, *self._scores(version.name, spare)))
            if first and first.is_broad and not second.is_conclusive:  # It is too blunt to overrule the first.
                raise
            return replace(second, doubt=str(failure))

    def _scores(self, name: str, probe: Probe) -> list[np.ndarray]:
        return [np.array(self._engine.score(probe.ids, adapter)) for adapter in (None, name)]

    def _compare(self, probe: Probe, base: np.ndarray, adapted: np.ndarray) -> SyncReport:
        noise = float(np.abs(base - probe.base).mean())
        if not noise <= max_gap(self._engine.is_bf16 or probe.is_bf16):
            raise CheckFailed(
                f"with no adapter, the engine's log-probabilities are {noise:.3g} from the trainer's: "
                "check that model.base is the same on every node"
            )
        expected = np.array(probe.adapted) - probe.base
        effect, errors = float(np.abs(expected).mean()), np.abs(adapted - base - expected)
        mean_noise, slack = max(noise, probe.rounding), _EFFECT_MARGIN * effect + _FLOOR
        # A few tokens that take another expert make most of the mean noise. A fault moves them all.
        median_noise = max(float(np.median(np.abs(base - probe.base))), probe.median_rounding)
        by_mean = float(errors.mean()), _NOISE_MARGIN * max(mean_noise, _BF16_NOISE * probe.is_bf16) + slack
        by_median = float(np.median(errors)), max(_NOISE_MARGIN * median_noise, mean_noise) + slack
        error, allowed = by_median if (is_broad := by_median[0] > by_median[1]) else by_mean
        return SyncReport(effect, allowed, error, is_broad)

    def _check_is_new(self, version: AdapterVersion, base: np.ndarray, scores: np.ndarray) -> None:
        """A step can be far smaller than the noise, but an engine that serves something old may repeat every bit."""
        zeros = "the base alone, as it would an adapter of zeros"
        self._scored[hash(base.tobytes())] = zeros, "", np.array(version.probe.base)
        now, self._jitter = np.array(version.probe.adapted), max(self._jitter, version.probe.jitter)
        entry = f"adapter {version.name}", version.checksum, now
        served, checksum, then = self._scored.setdefault(hash(scores.tobytes()), entry)
        if checksum != version.checksum and np.median(np.abs(now - then)) > _NOISE_MARGIN * self._jitter + _FLOOR:
            raise CheckFailed(
                f"the engine does not apply adapter {version.name}: the probe has changed in the trainer, and the "
                f"engine scores it exactly as it did {served}"
            )


def _passed(name: str, report: SyncReport) -> SyncReport:
    if not report.error <= report.tolerance:
        raise CheckFailed(
            f"the engine does not apply adapter {name} as the trainer does: it moves log-probabilities by "
            f"{report.effect:.3g} in the trainer, and the engine is off by {report.error:.3g}, "
            f"where {report.tolerance:.3g} is allowed"
        )
    return report
