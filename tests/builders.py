"""Trainers, engines and samples for tests that run in one process."""

from policy.adapter_files import with_warm_start_settings
from policy.messages import Sample
from policy.settings import ModelSettings
from rollout.embedded import EmbeddedEngine
from trainer.settings import TrainerSettings
from trainer.trainer import Trainer


def model_settings(base="tiny-glm", warm_start=None, **keys):
    return with_warm_start_settings(ModelSettings(base=str(base), warm_start=warm_start and str(warm_start), **keys))


def make_trainer(settings, token_budget=8192):
    return Trainer(settings, TrainerSettings(token_budget=token_budget), seed=0)


def engine_like(trainer, settings):
    """An engine that holds the trainer's adapter as "v1"."""
    engine = EmbeddedEngine(settings)
    engine.load_adapter("v1", trainer.adapter_shards())
    return engine


def whole(ids):
    return Sample(ids, tuple(range(1, len(ids))))


def factors_of(trainer):
    return {name: factor.detach().clone() for name, factor in trainer.adapter.parameters().items()}


def gradients_of(trainer):
    return {name: factor.main_grad.clone() for name, factor in trainer.adapter.parameters().items()}


def same_bits(first, second):
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)
