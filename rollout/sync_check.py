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


def load_and_prove(engine: Engine, version: AdapterVersion, shards: Iterable[bytes], is_bf16: bool) -> SyncReport:
    checksum = engine.load_adapter(version.name, shards)
    if checksum != version.checksum:
        raise CheckFailed(
            f"adapter {version.name} has checksum {version.checksum[:12]} in the trainer, "
            f"but {checksum[:12]} in the engine"
        )
    probe = version.probe
    base, adapted = (np.array(engine.score(probe.ids, adapter)) for adapter in (None, version.name))
    noise = float(np.abs(base - probe.base).mean())
    if not noise <= max_gap(is_bf16):
        raise CheckFailed(
            f"with no adapter, the engine's log-probabilities are {noise:.3g} from the trainer's: "
            "check that model.base is the same on every node"
        )
    expected = np.array(probe.adapted) - probe.base
    effect, error = float(np.abs(expected).mean()), float(np.abs(adapted - base - expected).mean())
    tolerance = _NOISE_MARGIN * max(noise, probe.rounding) + _EFFECT_MARGIN * effect + _FLOOR
    if not error <= tolerance:
        raise CheckFailed(
            f"the engine does not apply adapter {version.name} as the trainer does: it moves log-probabilities by "
            f"{effect:.3g} in the trainer, and the engine is off by {error:.3g}, where {tolerance:.3g} is allowed"
        )
    return SyncReport(effect, tolerance)
