"""The recipe's `env` and `rollout` sections, and the keys of `dapo` that shape sampling."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, field_validator, model_validator

from nibble.core.scalars import LARGEST
from nibble.core.section import Section
from nibble.rollout.engines.interface import CACHE_GB, LARGEST_SUPPORT, Sampling
from nibble.rollout.engines.kinds import ENGINES, EngineKind, EngineName

API_KEY_VARIABLE, ADMIN_KEY_VARIABLE = "NIBBLE_SGLANG_API_KEY", "NIBBLE_SGLANG_ADMIN_KEY"
_KEY_FLAGS = ("--api-key", "--admin-api-key")
MAX_DROPPED = 0.5
MOST_EPISODES = 2**20
"""That are played at once. The driver holds them all."""
_FULL_REPLIES = 4096  # In an episode, by default. Ten times Mario's longest.


class EnvSettings(Section):
    id: str = ""
    """A Gymnasium id, or `path/to/file.py:ClassName`. Only an agent, or SFT from `sft.data`, runs without one."""
    agent: str | None = Field(default=None, min_length=1)
    """`path/to/file.py:function` or `module:function`. It plays each row of `env.args.data` through OpenAI's API."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Passed to the environment's constructor, or to the agent."""
    timeout: float = Field(default=600, gt=0, le=1e9)
    """Seconds that one call to the environment may take, after which its process is killed."""
    failure_reward: float | None = Field(default=None, ge=-LARGEST, le=LARGEST)
    """For an episode whose environment fails on a reply. null is the lower of 0 and the lowest reward beside it."""
    workers: int = Field(default=256, ge=1, le=4096)
    """The most processes for your code, in each rollout actor. Together they keep to a quarter of the RAM."""

    @model_validator(mode="after")
    def _names_one_thing_to_play(self) -> Self:
        if self.id and self.agent:
            raise ValueError("an agent is its own environment: remove env.id or env.agent")
        if not (self.id or self.agent):
            raise ValueError("there is nothing to play: set env.id, or env.agent")
        return self


class OverlongSettings(Section):
    """DAPO's soft punishment of long replies."""

    tokens: int = Field(ge=1)
    """The penalty rises from 0 over this many tokens, the last of `rollout.max_tokens`."""
    scale: float = Field(default=1.0, gt=0, le=1e9)
    """The penalty at `rollout.max_tokens`, in the units of the reward."""


class SglangSettings(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # YAML reads a flag's value as a number.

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

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        names = [flag.partition("=")[0] for flag in self.flags if flag.startswith("--a")]  # argparse takes any prefix.
        if any(key.startswith(name) for name in names for key in _KEY_FLAGS) or "@" in "".join(self.urls):
            raise ValueError(
                "a recipe is saved and sent to wandb, so it must hold no key. nibble makes the keys of the servers "
                f"that it launches, and reads those of yours from {API_KEY_VARIABLE} and {ADMIN_KEY_VARIABLE}"
            )
        if wrong := [url for url in self.urls if not re.fullmatch(r"https?://[^\s/?#]+(/[^\s?#]*)?", url)]:
            raise ValueError(f"urls[{self.urls.index(wrong[0])}] is no server's address: write it as http://host:port")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise ValueError("urls names a server twice: name each once")
        if self.urls and self.flags:
            raise ValueError("with urls nibble launches no server, so flags would do nothing: remove one of them")
        return self


class RolloutSettings(Section):
    engine: EngineName = "embedded"
    """`embedded` runs in the rollout actor, with the whole model on one device."""
    gpus: int = Field(default=1, ge=1, le=64)
    """Of each engine. The embedded engine has one."""
    replicas: int = Field(default=1, ge=1, le=4096)
    """Rollout actors, each with its own engine."""
    temperature: float = Field(default=1.0, gt=0)
    """Of sampling in training, and in evaluation unless `eval.temperature` is set."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this much, and 4096 at most. The trainer does likewise."""
    top_k: int | None = Field(default=None, ge=2, le=LARGEST_SUPPORT)
    """Sample among at most this many tokens."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """A reply ends with the first of these strings in its answer."""
    max_tokens: int = Field(default=256, ge=1)
    """The longest reply in one turn."""
    max_episode_tokens: int | None = Field(default=None, ge=1)
    """The most sampled tokens in an episode. null is 4096 times `max_tokens`."""
    overlong: OverlongSettings | None = None
    max_dropped: float = Field(default=MAX_DROPPED, ge=0, le=1)
    """The share of the episodes of a step, an evaluation or the teacher that may fail. More stop the run."""
    history: NonNegativeInt | Literal["all"] = 0
    """How many past turns the prompt shows, or `all`."""
    overlap: bool = False
    """Play the next step's episodes while this step trains, so with an adapter that is one version behind."""
    routing_replay: bool = False
    """The trainer sends each token to the experts that the engine chose."""
    max_gap: float | None = Field(default=None, gt=0)
    """How far the engine's log-probabilities of sampled tokens may be from the trainer's, on average.

    null is 0.3 if either computes in bf16, and otherwise 0.02.
    """
    cache_gb: float = Field(default=CACHE_GB, gt=0, le=1e6)
    """How much of its prompts and past turns the embedded engine keeps. What does not fit is computed again."""
    colocate: bool = False
    """SGLang runs on the trainer's GPUs, and gives back its KV cache while the trainer steps."""
    restarts: int = Field(default=3, ge=0)
    """How often in a row an engine that dies or hangs is started again."""
    sglang: SglangSettings = SglangSettings()

    @property
    def kind(self) -> EngineKind:
        return ENGINES[self.engine]

    @property
    def launches_servers(self) -> bool:
        return self.kind.has_server and not self.sglang.urls

    @property
    def attaches_servers(self) -> bool:
        """Whether the engines are servers that the user runs."""
        return self.kind.has_server and bool(self.sglang.urls)

    @property
    def concurrency(self) -> int:
        """How many calls one replica may be playing at once."""
        return self.sglang.concurrency if self.kind.batches_continuously else 1

    @property
    def episode_tokens(self) -> int:
        return self.max_episode_tokens or _FULL_REPLIES * self.max_tokens

    def sampling(self, stop_ids: frozenset[int]) -> Sampling:
        return Sampling(self.temperature, self.max_tokens, stop_ids, self.top_p, self.top_k)

    def overlong_penalty(self, length: int) -> float:
        """Of a reply of `length` tokens."""
        if not self.overlong:
            return 0.0
        return self.overlong.scale * max(length - self.max_tokens + self.overlong.tokens, 0) / self.overlong.tokens

    @field_validator("stop")
    @classmethod
    def _has_real_newlines(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        if any(re.search(r"\\n(?![a-z])", text) for text in stop):  # LaTeX's \newpage is meant as it is.
            raise ValueError(
                "a string has a backslash and an n, and not a newline: put it in double quotes, "
                r"""and in a shell put single ones around it all, as 'rollout.stop=["\n"]'"""
            )
        return stop

    @model_validator(mode="after")
    def _options_go_together(self) -> Self:
        if self.colocate and not self.launches_servers:
            raise ValueError("colocate is for servers that nibble launches: set rollout.engine=sglang with no urls")
        if self.colocate and self.overlap:
            raise ValueError("a colocated engine has no KV cache while the trainer steps: turn off colocate or overlap")
        if self.attaches_servers and (count := len(self.sglang.urls)) != self.replicas:
            raise ValueError(f"each replica takes one of rollout.sglang.urls: set rollout.replicas={count}")
        if self.episode_tokens < self.max_tokens:
            raise ValueError(
                f"max_episode_tokens is {self.episode_tokens}, which leaves no room for one reply of "
                f"{self.max_tokens}: raise it, or lower rollout.max_tokens"
            )
        if self.overlong and self.overlong.tokens >= self.max_tokens:
            raise ValueError(
                f"overlong.tokens is {self.overlong.tokens} and max_tokens is {self.max_tokens}, so every reply would "
                "be overlong: make it less than rollout.max_tokens, or set rollout.overlong=null"
            )
        if self.gpus > 1 and not self.kind.has_server:
            raise ValueError(
                f"the {self.kind.title} engine uses one GPU: set rollout.gpus=1, and raise rollout.replicas instead"
            )
        return self


class GroupSettings(Section):
    groups: int = Field(default=4, ge=1)
    """Groups that a step trains on."""
    group_size: int = Field(default=16, ge=2)
    """Episodes in a group. They start from the same `reset(seed=...)`."""
    dynamic_sampling: bool = True
    """Replace groups whose rewards are all equal, as they teach nothing. With `dapo.teacher` they do, and stay."""
    max_rounds: int = Field(default=10, ge=1)
    """The most rounds of drawing in a step."""
    draw_ahead: int = Field(default=1, ge=0)
    """With SGLang, spare groups that are played before they are known to be needed. They change only the time."""

    @model_validator(mode="after")
    def _fits_the_driver(self) -> Self:
        if (episodes := self.groups * self.group_size) > MOST_EPISODES:
            raise ValueError(
                f"a step would hold {episodes:,} episodes, and the limit is {MOST_EPISODES:,}: "
                "lower dapo.groups or dapo.group_size"
            )
        return self
