"""Proving that an engine applies the trainer's adapter."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from policy.errors import CheckFailed
from policy.messages import AdapterVersion
from rollout.engine import Engine

# All are mean absolute differences of log-probabilities.
_NOISE_MARGIN, _EFFECT_MARGIN, _FLOOR = 4.0, 0.02, 1e-5


@dataclass(frozen=True)
class SyncReport:
    effect: float
    """How far the adapter moves the probe in the trainer."""
    tolerance: float
    """How far the engine was allowed to differ from that, given the measured noise."""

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

    def load_and_prove(self, version: AdapterVersion, shards: Iterable[bytes]) -> SyncReport:
        checksum = self._engine.load_adapter(version.name, shards)
        if checksum != version.checksum:
            raise CheckFailed(
                f"adapter {version.name} has checksum {version.checksum[:12]} in the trainer, "
                f"but {checksum[:12]} in the engine"
            )
        probe = version.probe
        base, adapted = (np.array(self._engine.score(probe.ids, adapter)) for adapter in (None, version.name))
        noise = float(np.abs(base - probe.base).mean())
        if not noise <= max_gap(self._engine.is_bf16 or probe.is_bf16):
            raise CheckFailed(
                f"with no adapter, the engine's log-probabilities are {noise:.3g} from the trainer's: "
                "check that model.base is the same on every node"
            )
        self._scored[hash(base.tobytes())] = "the base alone, as it would an adapter of zeros", "", np.array(probe.base)
        self._check_is_new(version, adapted)
        expected = np.array(probe.adapted) - probe.base
        effect, error = float(np.abs(expected).mean()), float(np.abs(adapted - base - expected).mean())
        tolerance = _NOISE_MARGIN * max(noise, probe.rounding) + _EFFECT_MARGIN * effect + _FLOOR
        if not error <= tolerance:
            raise CheckFailed(
                f"the engine does not apply adapter {version.name} as the trainer does: it moves log-probabilities by "
                f"{effect:.3g} in the trainer, and the engine is off by {error:.3g}, where {tolerance:.3g} is allowed"
            )
        return SyncReport(effect, tolerance)

    def _check_is_new(self, version: AdapterVersion, scores: np.ndarray) -> None:
        """A step can be far smaller than the noise, but an engine that serves something old may repeat every bit."""
        now, self._jitter = np.array(version.probe.adapted), max(self._jitter, version.probe.jitter)
        entry = f"adapter {version.name}", version.checksum, now
        served, checksum, then = self._scored.setdefault(hash(scores.tobytes()), entry)
        if checksum != version.checksum and np.median(np.abs(now - then)) > _NOISE_MARGIN * self._jitter + _FLOOR:
            raise CheckFailed(
                f"the engine does not apply adapter {version.name}: the probe has changed in the trainer, and the "
                f"engine scores it exactly as it did {served}"
            )
