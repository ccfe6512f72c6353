"""The recipe: every package's section, and the sections of the run itself."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from nibble.core.section import Section
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.settings import ModelSettings
from nibble.rollout.settings import MOST_EPISODES, EnvSettings, GroupSettings, RolloutSettings
from nibble.trainer.settings import DapoUpdateSettings, StageSettings, TeacherSettings, TrainerSettings

Stage = Literal["sft", "dapo"]
STAGES: tuple[Stage, ...] = ("sft", "dapo")
GPU_GB = {"B200": 180, "H200": 141, "H100": 80, "A100": 80, "A100-40GB": 40, "L40S": 48}


class SftSettings(StageSettings):
    data: str | list[str | dict[str, Any]] | dict[str, Any] | None = Field(default=None, min_length=1)
    """A JSONL, JSON, Parquet or CSV file, a data set, or a list of them. null records the environment's teacher."""
    teacher_episodes: int = Field(default=20, ge=1, le=MOST_EPISODES)
    """How many to record, with no `data`."""
    batch_size: int = Field(default=64, ge=1)
    """Rows in one update, at most all of them."""
    validation: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of `data` that is held out. null is 5%, up to 500 rows, if all rows are text, and otherwise none."""
    validate_every: int = Field(default=50, ge=1)
    """Steps between measurements of `val/loss`. The first and the last step have one too."""


class TargetSettings(Section):
    """DAPO ends early once `metric`, averaged over the last `steps` steps, is at least `value`."""

    metric: str = "rollout/raw_reward"
    """Any name in metrics.jsonl. For `eval/<name>`, set `eval.every`: `steps` then counts evaluations."""
    value: float
    """The mean to reach."""
    steps: int = Field(default=3, ge=1)
    """How many make the mean."""


class DapoSettings(DapoUpdateSettings, GroupSettings):
    stored_mb: Annotated[float, Field(ge=0)] | None = 4
    """Megabytes of a step's episodes to store. Its first and its best-paid group are always stored. null stores all."""
    target: TargetSettings | None = None

    @property
    def grouping(self) -> GroupSettings:
        """A teacher has something to teach in every group."""
        return self.changed(dynamic_sampling=False) if self.teacher else self


class EvalSettings(Section):
    episodes: int = Field(default=64, ge=0, le=MOST_EPISODES)
    """The tasks to play after each stage, from each set. 0 turns evaluation off.

    With `nibble/Prompts-v0` or an agent, the default is every held-out row.
    """
    samples: int = Field(default=1, ge=1, le=MOST_EPISODES)
    """Episodes for each task. Above 1, `eval/pass@K` is logged, for K = samples and the powers of 2 below it."""
    temperature: float | None = Field(default=None, ge=0)
    """0 is greedy. null is `rollout.temperature`."""
    every: int | None = Field(default=None, ge=1)
    """Also evaluate once in this many DAPO steps."""
    at_start: bool = False
    """Also evaluate before the run's first step."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Replace these of `env.args` in evaluation, such as the levels or the file of prompts."""
    sets: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Evaluations by name, each with its own replacements for `env.args`. Each is logged as `eval/NAME/...`."""

    @property
    def args_by_set(self) -> dict[str, dict[str, Any]]:
        """All that is played. The set of `args` has an empty name, and named sets replace it if it has no args."""
        return ({"": self.args} if self.args or not self.sets else {}) | self.sets

    @field_validator("sets", mode="before")
    @classmethod
    def _have_plain_names(cls, sets: Any) -> Any:
        for name, args in sets.items() if isinstance(sets, dict) else ():
            if not re.fullmatch(r"[\w-]+", str(name)) or name == "reward":
                raise ValueError(f"{name!r} cannot name a set: use letters, digits, _ and -, and not the word reward")
            if not isinstance(args, dict):
                raise ValueError(f"give the set {name} the env.args that it replaces, as {name}: {{data: test.jsonl}}")
        return {str(name): args for name, args in sets.items()} if isinstance(sets, dict) else sets

    @model_validator(mode="after")
    def _fits_the_driver(self) -> Self:
        if (episodes := self.episodes * self.samples) > MOST_EPISODES:
            raise ValueError(
                f"a set would hold {episodes:,} episodes, and the limit is {MOST_EPISODES:,}: "
                "lower eval.episodes or eval.samples"
            )
        return self


class CheckpointSettings(Section):
    every: int = Field(default=10, ge=1)
    """Steps between checkpoints. An evaluation, and the end of a stage, make one too."""
    minutes: float | None = Field(default=15, gt=0)
    """A step that ends this long after the last checkpoint makes one too. null saves by steps alone."""
    keep: int = Field(default=3, ge=1)
    """The newest. The best, by evaluation and by training reward, and the last healthy one are kept too."""

    def is_due(self, step: int, unsaved_seconds: float) -> bool:
        return step % self.every == 0 or (self.minutes is not None and unsaved_seconds >= 60 * self.minutes)


class GuardSettings(Section):
    patience: int | None = Field(default=5, ge=1)
    """Unhealthy steps in a row that stop the run, and steps with no signal left that finish it. null only warns."""


class WandbSettings(Section):
    project: str = Field(default="nibble", pattern=r"^[^/\\#?%:]{1,128}$")
    """The project of wandb's run, which is named after `run_dir`."""
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`off` is `disabled`. `auto` follows WANDB_MODE if that is set, and is otherwise online when logged in."""


class PlanSettings(Section):
    gpu: str | float | None = None
    """B200, H200, H100, A100, A100-40GB, L40S, or a size in GB. `train` refuses a run that does not fit it.

    null plans for this host, and only warns.
    """
    shared: bool = False
    """Plan the embedded engines on the trainer's GPUs, where they run if the cluster has no others."""

    @field_validator("gpu")
    @classmethod
    def _is_known(cls, gpu: str | float | None) -> str | float | None:
        if isinstance(gpu, str) and (name := next((name for name in GPU_GB if name.lower() == gpu.lower()), None)):
            return name
        if isinstance(gpu, str) or (gpu is not None and not 0 < gpu < 1e6):
            raise ValueError(f"give a size in GB, or one of {', '.join(GPU_GB)}")
        return gpu


class Recipe(Section):
    run_dir: str = Field(min_length=1)
    """The run folder. If it holds a checkpoint, the run goes on from there."""
    seed: int = 0
    """Decides the new adapter, the order of rows, and every episode."""
    model: ModelSettings
    env: EnvSettings | None = None
    chat: ChatSettings = ChatSettings()
    sft: SftSettings | None = None
    dapo: DapoSettings | None = None
    trainer: TrainerSettings = TrainerSettings()
    rollout: RolloutSettings = RolloutSettings()
    plan: PlanSettings = PlanSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    guard: GuardSettings = GuardSettings()
    wandb: WandbSettings = WandbSettings()

    def stage(self, name: Stage) -> StageSettings:
        """An absent section is a stage of no steps."""
        return getattr(self, name) or StageSettings(steps=0)

    @property
    def env_id(self) -> str | None:
        return self.env.id if self.env else None

    @property
    def records_teacher(self) -> bool:
        return self.sft is not None and self.sft.steps > 0 and self.sft.data is None

    @property
    def evaluates(self) -> bool:
        return self.env is not None and self.eval.episodes > 0

    @property
    def eval_envs(self) -> dict[str, EnvSettings]:
        """By the name of their set."""
        if not (env := self.env):
            return {}
        return {name: env.model_copy(update={"args": env.args | args}) for name, args in self.eval.args_by_set.items()}

    @property
    def plays(self) -> bool:
        return self.records_teacher or self.evaluates or self.stage("dapo").steps > 0

    @property
    def teacher(self) -> TeacherSettings | None:
        """That of distillation, if DAPO has any steps."""
        return self.dapo.teacher if self.dapo and self.dapo.steps else None

    @property
    def teacher_engines(self) -> RolloutSettings | None:
        """For a teacher with a base of its own. They share the interpreter, timeouts and restarts of the rollout's."""
        if not (self.teacher and self.teacher.base):
            return None
        teacher, rollout = self.teacher, self.rollout
        return RolloutSettings(
            engine=teacher.engine or rollout.engine,
            gpus=teacher.gpus,
            replicas=teacher.replicas,
            max_tokens=1,
            restarts=rollout.restarts,
            sglang=rollout.sglang.changed(urls=(), flags=teacher.flags),
        )

    @model_validator(mode="after")
    def _has_an_engine_that_suits_the_teacher(self) -> Self:
        teacher = self.teacher
        if teacher and (teacher.gpus > 1 or teacher.flags) and (teacher.engine or self.rollout.engine) != "sglang":
            raise ValueError("dapo.teacher.gpus and dapo.teacher.flags are for SGLang: set dapo.teacher.engine=sglang")
        return self

    @model_validator(mode="after")
    def _has_an_environment_to_play(self) -> Self:
        if self.plays and self.env is None:
            raise ValueError("DAPO, and SFT without sft.data, need an environment: set env.id")
        if self.records_teacher and self.env and self.env.agent:
            raise ValueError("an agent has no teacher to record: set sft.data, or sft=null")
        return self

    @model_validator(mode="after")
    def _has_rows_to_hold_out(self) -> Self:
        if self.sft and self.sft.validation and self.records_teacher:
            raise ValueError("sft.validation splits sft.data: make that file with `nibble demos`, and name it")
        return self

    @model_validator(mode="after")
    def _leaves_replies_unmasked(self) -> Self:
        if self.dapo and self.dapo.mask_truncated and self.rollout.max_tokens == 1 and not self.rollout.stop:
            raise ValueError(
                "rollout.max_tokens=1 cuts off every reply but an empty one, so dapo.mask_truncated would leave "
                "nothing to train on: set it to false"
            )
        return self

    @model_validator(mode="after")
    def _colocated_engines_fit_the_ranks(self) -> Self:
        if self.rollout.colocate and (gpus := self.rollout.replicas * self.rollout.gpus) > self.trainer.ranks:
            raise ValueError(
                f"the colocated engines need {gpus} GPUs, and the trainer has {self.trainer.ranks}: "
                "lower rollout.replicas or rollout.gpus, or raise trainer.ranks"
            )
        return self
