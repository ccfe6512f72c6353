"""The trainer's half of the sync check: its scores of two fixed sequences, with and without the adapter."""

import torch
from torch import Tensor

from policy.adapter import Adapter
from policy.messages import Ids, Probe, Sample
from policy.seeds import derive_seed
from trainer.losses import CROSS_ENTROPY
from trainer.passes import Passes

PROBE_TOKENS = 48


def every_token(ids: Ids) -> Sample:
    return Sample(ids, tuple(range(1, len(ids))))


class Prober:
    def __init__(self, adapter: Adapter, passes: Passes, words: int, dtype: torch.dtype, device: torch.device) -> None:
        self._adapter, self._passes = adapter, passes
        self._is_bf16, self._may_jitter = dtype == torch.bfloat16, device.type != "cpu"
        self.ids = tuple(derive_seed("probe", i) % words for i in range(PROBE_TOKENS))
        self._sequences = self.ids, self.ids[::-1]
        self._base: Tensor | None = None

    def probes(self) -> list[Probe]:
        """The probe and its spare."""
        if self._base is None:  # If the base ever changed, the engine would see it as a wrong effect of the adapter.
            self._base = self._scores(0.0)
        adapted = self._scores(1.0)
        # An engine can round the base exactly as we do, and the adapter otherwise. One ulp of scale shows by how much.
        moved = ((self._scores(1 + 2**-7) if self._is_bf16 else adapted) - adapted).abs()
        jitter = ((self._scores(1.0) if self._may_jitter else adapted) - adapted).abs()
        return [
            Probe(
                ids,
                tuple(self._base[i].tolist()),
                tuple(adapted[i].tolist()),
                float(moved[i].mean()),
                float(jitter[i].mean()),
                self._is_bf16,
                float(moved[i].median()),
            )
            for i, ids in enumerate(self._sequences)
        ]

    @torch.no_grad()
    def _scores(self, scale: float) -> Tensor:
        samples = list(map(every_token, self._sequences))
        with self._adapter.scaled(scale):
            return self._passes.run(samples, CROSS_ENTROPY, 1.0, 2 * PROBE_TOKENS).logprobs.reshape(2, -1)
