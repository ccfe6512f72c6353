"""Trainers, engines and samples for tests that run in one process."""

from policy.messages import Sample
from policy.prepare import prepare_base, with_lora_resolved
from policy.settings import ModelSettings
from rollout.embedded import EmbeddedEngine
from trainer.settings import TrainerSettings
from trainer.trainer import Trainer


def model_settings(base="tiny-glm", warm_start=None, **keys):
    return with_lora_resolved(ModelSettings(base=str(base), warm_start=warm_start and str(warm_start), **keys))


def tiny_glm():
    """The folder of the testbed in NVFP4."""
    return prepare_base(model_settings()).folder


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
