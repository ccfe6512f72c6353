"""The recipe's `env` and `rollout` sections, and the keys of `dapo` that shape sampling."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from policy.settings import Section


class EnvSettings(Section):
    id: str = Field(min_length=1)
    """A Gymnasium id, or `path/to/file.py:ClassName`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Passed to the environment's constructor."""


class SglangSettings(Section):
    python: str | None = Field(default=None, min_length=1)
    """The interpreter of SGLang's environment. null is NIBBLE_SGLANG_PYTHON, or else what `make sglang` built."""
    flags: tuple[str, ...] = ()
    """Added to each server's command line, after ours."""
    urls: tuple[str, ...] = ()
    """Servers that you run, one for each replica. None is launched."""
    adapter_dir: str | None = Field(default=None, min_length=1)
    """Where each engine's node keeps the adapter for its server. null is the node's temporary folder."""
    concurrency: int = Field(default=256, ge=1, le=4096)
    """The most episodes in flight on one server. The others wait their turn."""
    timeout: float = Field(default=900, gt=0)
    """Seconds without an answer to a request, after which a server counts as hung."""
    start_timeout: float = Field(default=7200, gt=0)
    """Seconds that a server may take to start."""
    restarts: int = Field(default=3, ge=0)
    """How often in a row a server that fails is started again."""


class RolloutSettings(Section):
    engine: Literal["embedded", "sglang"] = "embedded"
    gpus: int = Field(default=1, ge=1, le=64)
    """Of each engine."""
    replicas: int = Field(default=1, ge=1)
    """Rollout actors, each with its own engine."""
    temperature: float = Field(default=1.0, gt=0)
    max_tokens: int = Field(default=256, ge=1)
    """The longest reply in one turn."""
    history: NonNegativeInt | Literal["all"] = 0
    """How many past turns the prompt shows."""
    overlap: bool = False
    """Play the next step's episodes while this step trains, so with an adapter that is one version behind."""
    routing_replay: bool = False
    """The trainer sends each token to the experts that the engine chose."""
    colocate: bool = False
    """SGLang runs on the trainer's GPUs, and gives back its KV cache while the trainer steps."""
    sglang: SglangSettings = SglangSettings()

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
