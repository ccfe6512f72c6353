"""Trainers, engines and samples for tests that run in one process."""

import json
from pathlib import Path

import torch
from typer.testing import CliRunner

from nibble.core.messages import Sample
from nibble.policy.base.prepare import prepare_base
from nibble.policy.lora.warm_start import resolve_model
from nibble.policy.settings import ModelSettings
from nibble.rl.commands.cli import app
from nibble.rl.watch.pass_metrics import GAP, engine_metrics
from nibble.rollout.engines.embedded import EmbeddedEngine
from nibble.trainer.objectives import cross_entropy
from nibble.trainer.settings import TrainerSettings
from nibble.trainer.trainer import Trainer


def model_settings(base="tiny-glm", warm_start=None, **keys):
    return resolve_model(ModelSettings(base=str(base), **keys), warm_start and Path(warm_start))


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


def leave_gradient(trainer, samples):
    """Of the cross-entropy, which it returns."""
    return trainer.forward_backward(samples, cross_entropy).means["loss"]


def gap_to_engine(trainer, samples):
    return engine_metrics([trainer.forward(samples)], samples)[GAP]


def gathered(trainer, kind):
    return {name: tensor for layer in trainer.optimizer.gathered(kind) for name, tensor in layer.items()}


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
