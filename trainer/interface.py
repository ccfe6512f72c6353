"""What the driver asks of a trainer, on however many ranks. Importing this loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from nibble.core.errors import CheckFailed
from nibble.core.messages import Ids, Sample
from nibble.policy.settings import Target
from nibble.trainer.gpu_usage import GpuUsage
from nibble.trainer.objectives import Loss
from nibble.trainer.settings import StageSettings

REFERENCE = "reference"
"""The folder of that adapter in a checkpoint."""


class TrainerDown(CheckFailed):
    """A rank died."""


@dataclass(frozen=True)
class PassResult:
    logprobs: np.ndarray
    """fp32, of every target in order."""
    means: dict[str, float] = field(default_factory=dict)
    """Of what the loss returned, over all targets."""
    disagreements: int = 0
    """Under routing replay, the (token, layer) pairs at which the trainer's routers would have chosen otherwise."""
    compared: int = 0
    """How many such pairs were compared. A pass with old log-probabilities compares none, as an earlier one has."""


class TrainerApi(Protocol):
    """A model with its adapter and its optimizer. It knows no algorithm."""

    def forward(self, samples: Sequence[Sample], temperature: float = 1.0, as_reference: bool = False) -> PassResult:
        """With no gradient, and with the adapter or else the one that `hold_reference` was given."""

    def hold_reference(self, folder: Path | None) -> None:
        """A second, frozen adapter with the same factors, or none. `save` writes it too, as `reference`."""

    def hold_teacher(self, folder: Path) -> None:
        """A frozen adapter for the same base, of any rank and targets. It is not saved."""

    def teacher_forward(self, samples: Sequence[Sample], temperature: float) -> PassResult:
        """As `forward`, with that adapter."""

    def forward_backward(
        self,
        samples: Sequence[Sample],
        loss: Loss,
        temperature: float = 1.0,
        old_logprobs: np.ndarray | None = None,
        with_entropy: bool = False,
        reference_logprobs: np.ndarray | None = None,
    ) -> PassResult:
        """Leaves the gradient of the mean loss. Without `old_logprobs`, they are the ones that this pass computes."""

    def optim_step(self, lr: float) -> float:
        """Clips and applies the gradient. Returns its norm before clipping."""

    def adapter_norms(self) -> dict[str, float]:
        """The Euclidean norms of the As and of the Bs, in all and for each LoRA target, under their metrics' names."""

    def start_stage(self, settings: StageSettings) -> None:
        """Keeps the adapter, with a new optimizer."""

    def save(self, folder: Path) -> dict[str, str]:
        """Returns each file's SHA-256, by its path in `folder`."""

    def restore(self, folder: Path, settings: StageSettings) -> None:
        """Goes on with the stage that was saved in `folder`, by any layout."""

    def load_first_adapter(self) -> None:
        """The one that the model was built with, or else a new adapter."""

    def load_canary(self, targets: tuple[Target, ...], projection: str | None = None, size: float = 1.0) -> None:
        """A random adapter on these targets, or on their `projection` alone."""

    def check_gradients(self) -> None:
        """Shows that every factor is wired to the loss. Call with a canary loaded: a zero B hides its A."""

    def check_packing(self) -> None:
        """Shows that samples in one pack, with and without a shared prefix, score as they do apart."""

    def projections(self) -> list[tuple[Target | None, str]]:
        """Each kind that has a LoRA, such as `("attention", "o_proj")`."""

    def score(self, sequences: Sequence[Ids]) -> list[list[float]]:
        """The log-probability of every token after the first."""

    def scaled_logprobs(self, samples: Sequence[Sample], scale: float) -> list[float]:
        """Of every target, with the adapter's effect multiplied by `scale`."""

    def computes_in_bf16(self) -> bool: ...

    def release_memory(self) -> None:
        """Hands torch's cached GPU blocks back to the driver, for an engine that shares the GPU."""

    def gpu_usage(self) -> GpuUsage | None: ...

    def capacity(self) -> tuple[bool, int]:
        """Whether the ranks are on GPUs, and the least bytes that any has: its GPU's but for others', or its host's."""

    def recompute_above(self, tokens: int) -> None:
        """Passes whose packs are no longer keep their activations."""
