"""Refusing, before any launch, what SGLang cannot serve or would serve wrongly."""

from policy.errors import InputError
from policy.settings import ModelSettings
from policy.source import find_config
from rollout.settings import RolloutSettings


def check_servable(model: ModelSettings, rollout: RolloutSettings, on_gpu: bool) -> None:
    _, scheme = find_config(model.base, model.layers)
    if scheme.kind == "nf4":
        raise InputError(f"{model.base} is in NF4, which SGLang cannot serve: set rollout.engine=embedded")
