"""The recipe's `env` and `rollout` sections, and the keys of `dapo` that shape sampling."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from policy.settings import Section


class EnvSettings(Section):
    id: str = Field(min_length=1)
    """A Gymnasium id, or `path/to/file.py:ClassName`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Passed to the environment's constructor."""


class RolloutSettings(Section):
    engine: Literal["embedded", "sglang"] = "embedded"
    """`sglang` can be planned, but not run."""
    gpus: int = Field(default=1, ge=1, le=64)
    """Of each engine."""
    replicas: int = Field(default=1, ge=1)
    """Rollout actors, each with its own engine."""
    temperature: float = Field(default=1.0, gt=0)
    max_tokens: int = Field(default=256, ge=1)
    """The longest reply in one turn."""
    history: NonNegativeInt | Literal["all"] = 0
    """How many past turns the prompt shows."""

    @model_validator(mode="after")
    def _embedded_has_one_gpu(self) -> Self:
        if self.engine == "embedded" and self.gpus > 1:
            raise ValueError("the embedded engine uses one GPU: set rollout.gpus=1, and raise rollout.replicas instead")
        return self


class GroupSettings(Section):
    groups: int = Field(default=4, ge=1)
    """Groups that a step trains on."""
    group_size: int = Field(default=16, ge=2)
    """Episodes in a group. They start from the same `reset(seed=...)`."""
    dynamic_sampling: bool = True
    """Replace groups whose rewards are all equal, as they teach nothing."""
    max_rounds: int = Field(default=10, ge=1)
    """The most rounds of drawing in a step."""
