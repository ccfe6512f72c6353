"""The recipe: every package's section, and the sections of the run itself."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from policy.settings import ModelSettings, Section
from rollout.settings import ChatSettings, EnvSettings, GroupSettings, RolloutSettings
from trainer.settings import DapoUpdateSettings, StageSettings, TrainerSettings

Stage = Literal["sft", "dapo"]
STAGES: tuple[Stage, ...] = ("sft", "dapo")
GPU_GB = {"B200": 180, "H200": 141, "H100": 80, "A100": 80, "A100-40GB": 40, "L40S": 48}


class SftSettings(StageSettings):
    data: str | None = Field(default=None, min_length=1)
    """A JSONL file. null records the environment's teacher."""
    teacher_episodes: int = Field(default=20, ge=1)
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
    target: TargetSettings | None = None


class EvalSettings(Section):
    episodes: int = Field(default=64, ge=0)
    """Played after each stage. 0 turns evaluation off."""
    every: int | None = Field(default=None, ge=1)
    """Also evaluate once in this many DAPO steps."""
    at_start: bool = False
    """Also evaluate before the run's first step."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Replace these of `env.args` in evaluation, such as the levels or the file of prompts."""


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
    def records_teacher(self) -> bool:
        return self.sft is not None and self.sft.steps > 0 and self.sft.data is None

    @property
    def evaluates(self) -> bool:
        return self.env is not None and self.eval.episodes > 0

    @property
    def eval_env(self) -> EnvSettings | None:
        """None if evaluation plays the same environment as training."""
        if not (self.env and self.eval.args):
            return None
        return self.env.model_copy(update={"args": self.env.args | self.eval.args})

    @property
    def plays(self) -> bool:
        return self.records_teacher or self.evaluates or self.stage("dapo").steps > 0

    @model_validator(mode="after")
    def _has_an_environment_to_play(self) -> Self:
        if self.plays and self.env is None:
            raise ValueError("DAPO, and SFT without sft.data, need an environment: set env.id")
        return self

    @model_validator(mode="after")
    def _has_rows_to_hold_out(self) -> Self:
        if self.sft and self.sft.validation and self.records_teacher:
            raise ValueError("sft.validation splits sft.data: make that file with `nibble demos`, and name it")
        return self

    @model_validator(mode="after")
    def _colocated_engines_fit_the_ranks(self) -> Self:
        if self.rollout.colocate and (gpus := self.rollout.replicas * self.rollout.gpus) > self.trainer.ranks:
            raise ValueError(
                f"the colocated engines need {gpus} GPUs, and the trainer has {self.trainer.ranks}: "
                "lower rollout.replicas or rollout.gpus, or raise trainer.ranks"
            )
        return self
