"""Trainers, engines and samples for tests that run in one process."""

import json

import torch
from typer.testing import CliRunner

from policy.messages import Sample
from policy.prepare import prepare_base, with_lora_resolved
from policy.settings import ModelSettings
from rl.cli import app
from rollout.embedded import EmbeddedEngine
from trainer.settings import TrainerSettings
from trainer.trainer import Trainer


def model_settings(base="tiny-glm", warm_start=None, **keys):
    return with_lora_resolved(ModelSettings(base=str(base), warm_start=warm_start and str(warm_start), **keys))


def tiny_glm():
    """The folder of the testbed in NVFP4."""
    return prepare_base(model_settings()).folder


def make_trainer(settings, token_budget=8192, recompute=False, peers=None, **layout):
    return Trainer(settings, TrainerSettings(token_budget=token_budget, recompute=recompute, **layout), 0, peers)


def engine_like(trainer, settings):
    """An engine that holds the trainer's adapter as "v1"."""
    engine = EmbeddedEngine(settings)
    engine.load_adapter("v1", trainer.adapter_shards())
    return engine


def nibble_command(*arguments, status=0):
    """Run it in this process, and check its exit status."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def whole(ids):
    return Sample(ids, tuple(range(1, len(ids))))


def gathered(trainer, kind):
    return {name: tensor for layer in trainer.gathered(kind) for name, tensor in layer.items()}


def factors_of(trainer):
    return {name: factor.detach().clone() for name, factor in trainer.adapter.parameters().items()}


def gradients_of(trainer):
    return {name: factor.main_grad.clone() for name, factor in trainer.adapter.parameters().items()}


def state_of(trainer):
    kinds = ("master", "exp_avg", "exp_avg_sq")
    state = {f"{name}.{kind}": tensor for kind in kinds for name, tensor in gathered(trainer, kind).items()}
    return state | {"steps": torch.tensor(trainer.optimizer.steps)}


def same_bits(first, second):
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)
