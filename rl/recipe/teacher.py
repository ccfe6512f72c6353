"""From `dapo.teacher` to the model that scores the policy's tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nibble.core.errors import InputError
from nibble.policy.base.source import find_tokenizer
from nibble.policy.lora.warm_start import resolve_model
from nibble.policy.settings import LoraSettings, ModelChoice, ModelSpec
from nibble.rl.data.task_checks import is_unscored
from nibble.rl.plan.outline import targets_of
from nibble.rl.recipe.schema import Recipe
from nibble.rl.store.tokenizer_digests import tokenizer_difference


def teacher_model(recipe: Recipe, policy: ModelSpec) -> ModelSpec | None:
    """It downloads no weights, and refuses another tokenizer."""
    if not (teacher := recipe.teacher):
        return None
    _check_reward_is_used(recipe, teacher.reward_weight)
    adapter = Path(teacher.adapter) if teacher.adapter else None
    with about_the_teacher():
        if adapter and adapter.resolve().is_relative_to(Path(recipe.run_dir).resolve()):
            raise InputError(f"{adapter} is in run_dir, where this run replaces it: name a copy, or another run_dir")
        if adapter and not adapter.exists():
            raise InputError(f"{adapter} does not exist: name a run's adapter/ folder, or one that PEFT saved")
        if not (teacher.base and (engines := recipe.teacher_engines)):
            return resolve_model(policy.changed(lora=LoraSettings()), adapter)
        if any(Path(teacher.base).glob("adapter*.json")):
            raise InputError(f"{teacher.base} is an adapter, and no model: name it in dapo.teacher.adapter")
        if difference := tokenizer_difference(find_tokenizer(policy.base), find_tokenizer(teacher.base)):
            raise InputError(
                f"{teacher.base} has another tokenizer than {policy.base} ({difference}), so it cannot score the same "
                "ids: choose a teacher of the policy's own family, or have it write rows for sft.data"
            )
        model = ModelChoice(base=teacher.base, quant=teacher.quant, dtype=policy.dtype, device=policy.device)
        unserved = engines.kind.unserved_targets(model)
        # An engine always has room for an adapter, so a teacher without one gets the least.
        return resolve_model(model, adapter, lambda _: tuple(t for t in targets_of(model) if t not in unserved)[:1])


def _check_reward_is_used(recipe: Recipe, reward_weight: float) -> None:
    assert recipe.env and recipe.dapo
    shaping = {"dapo.discount": recipe.dapo.discount, "rollout.overlong": recipe.rollout.overlong}
    if not reward_weight:
        shaping["env.failure_reward"] = recipe.env.failure_reward
    for key, value in shaping.items() if not reward_weight or is_unscored(recipe.env) else ():
        if value is not None:
            raise InputError(f"this run learns from its teacher alone, so {key} would do nothing: set it to null")


@contextmanager
def about_the_teacher() -> Iterator[None]:
    """The errors of a model and of an engine name the policy's keys."""
    try:
        yield
    except InputError as error:
        text = str(error).replace("rollout.sglang.flags", "dapo.teacher.flags")
        for key in ("model.quant", "rollout.engine", "rollout.gpus", "rollout.replicas"):
            text = text.replace(key, f"dapo.teacher.{key.partition('.')[2]}")
        raise InputError(f"dapo.teacher: {text}") from None
