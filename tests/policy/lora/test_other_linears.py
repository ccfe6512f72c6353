"""LoRA on what is no default target: the head, embeddings, routers and the sparse indexer."""

import pytest
import torch

import nibble
from nibble.core.errors import InputError
from nibble.policy.lora.files import read_adapter
from nibble.policy.models.registry import FAMILIES
from nibble.policy.settings import TARGETS
from nibble.rl.loop import sft_update
from nibble.rollout.settings import RolloutSettings
from nibble.trainer.settings import StageSettings
from tests.policy.lora.test_export import make_run
from tests.support.builders import (
    engine_like,
    factors_of,
    gathered,
    leave_gradient,
    make_trainer,
    model_settings,
    nibble_command,
    same_bits,
    whole,
)
from tests.support.engines.agreement import IDS, assert_same_logits
from tests.support.local import LocalTrainer, local_rollouts
from tests.support.models import foreign
from tests.support.models.oracle import logprobs_of
from tests.support.models.stock_models import make_stock, with_peft
from tests.support.training.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")

PER_LAYER = dict(hidden_size_per_layer_input=12, vocab_size_per_layer_input=96, pad_token_id=None)
# The family, changes to its config, and the targets that an adapter on everything has beside the head and embeddings.
CASES = {
    "indexer": ("glm_moe_dsa", {}, {"routers", "indexer"}),
    "tied": ("granitemoe", {"vocab_size": 97}, {"routers"}),
    "shared expert's gate": ("qwen3_5_moe_text", {}, {"routers"}),
    "per-layer inputs": ("gemma4_text", PER_LAYER, {"routers"}),
}


def on_everything(model):
    """PEFT's adapter on every linear, embedding, router and routed expert."""
    modules = [name for name, one in model.named_modules() if isinstance(one, torch.nn.Linear | torch.nn.Embedding)]
    routers = [name for name, _ in model.named_parameters() if name.endswith((".gate.weight", ".router.weight"))]
    experts = [name for name, one in model.named_parameters() if one.ndim == 3 and ".experts." in name]
    alphas = dict.fromkeys(["lm_head", *routers[:1]], 5)
    return with_peft(model, target_modules=modules, target_parameters=routers + experts, alpha_pattern=alphas)


def save_everything(folder, kind, **changes):
    """With the copy of the base's head and embedding that PEFT adds."""
    stock = make_stock(kind, **changes)
    stock.save_pretrained(folder / "base")
    peft = on_everything(stock)
    peft.save_pretrained(folder / "adapter", save_embedding_layers=True)
    return peft, model_settings(folder / "base", folder / "adapter", dtype="fp32", quant="none")


def gradients_in_peft(peft, folder):
    tokens = torch.tensor([IDS])
    torch.nn.functional.cross_entropy(peft(tokens, use_cache=False).logits[0, :-1], tokens[0, 1:]).backward()
    for parameter in peft.parameters():
        if parameter.requires_grad:
            parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    peft.save_pretrained(folder, save_embedding_layers=False)
    return read_adapter(folder, FAMILIES[peft.config.model_type])


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


@pytest.mark.parametrize(("kind", "changes", "targets"), CASES.values(), ids=CASES)
def test_scores_and_gradients_are_pefts(tmp_path, kind, changes, targets):
    peft, settings = save_everything(tmp_path, kind, **changes)
    assert set(settings.lora.targets) - set(TARGETS) == {"head", "embeddings", *targets}
    assert_same_logits(nibble.load(settings.base, "none", settings.adapter), peft)
    trainer = make_trainer(settings, recompute=True)
    for scores in (trainer.score([IDS])[0], engine_like(trainer, settings).score(IDS, "v1")):
        torch.testing.assert_close(torch.tensor(scores), logprobs_of(peft, IDS), atol=1e-4, rtol=0)
    trainer.check_gradients()
    leave_gradient(trainer, [whole(IDS)])
    assert_same_gradients(gathered(trainer, "gradient"), gradients_in_peft(peft, tmp_path / "gradients"))


def test_a_run_resumes_and_weight_decay_leaves_the_indexer_alone(tmp_path):
    _, settings = save_everything(tmp_path, "glm_moe_dsa")
    trainer, stage = make_trainer(settings), StageSettings(weight_decay=0.5)
    trainer.start_stage(stage)
    before = factors_of(trainer)
    trainer.optim_step(0.1)  # With no gradient, so it only decays.
    for name, factor in factors_of(trainer).items():
        torch.testing.assert_close(factor, before[name] * (1 if ".indexer." in name else 0.95))
    sft_update(trainer, [whole(IDS)], lr=1e-2)
    trainer.save(tmp_path / "saved")
    resumed = make_trainer(model_settings(settings.base, tmp_path / "saved" / "adapter", dtype="fp32", quant="none"))
    resumed.restore(tmp_path / "saved", stage)
    for one in (trainer, resumed):
        sft_update(one, [whole(IDS)], lr=1e-2)
    assert same_bits(factors_of(resumed), factors_of(trainer))


def test_a_head_that_peft_ties_to_the_embedding_gives_its_logits(tmp_path):
    stock = make_stock("llama", tie_word_embeddings=True)
    stock.save_pretrained(tmp_path / "base")
    peft = with_peft(stock, target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    peft.save_pretrained(tmp_path / "adapter")
    assert_same_logits(nibble.load(tmp_path / "base", adapter=tmp_path / "adapter"), peft)


@pytest.mark.parametrize("change", [lambda head: head + 0.01, lambda head: head[:-1]], ids=["trained", "resized"])
def test_a_saved_head_that_is_not_the_bases_is_refused(tmp_path, change):
    _, settings = save_everything(tmp_path, "llama")
    key = "base_model.model.lm_head.base_layer.weight"
    foreign.edit_adapter(settings.adapter, lambda found: found | {key: change(found[key])})
    for load in (lambda: make_trainer(settings), lambda: nibble.load(settings.base, adapter=settings.adapter)):
        with pytest.raises(InputError, match=f"{key}, which differs from lm_head.weight"):
            load()


def test_nothing_is_trained_on_the_indexer_alone(tmp_path):
    with pytest.raises(InputError, match="indexer gets no gradient"):
        model_settings(lora={"targets": ["attention", "indexer"]})
    stock = make_stock("glm_moe_dsa")
    stock.save_pretrained(tmp_path / "base")
    with_peft(stock, target_modules=["wk"], target_parameters=[]).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="adapts only the indexer"):
        make_trainer(model_settings(tmp_path / "base", tmp_path / "adapter", quant="none")).check_gradients()


def test_sglang_is_refused_as_an_engine_and_as_an_export(tmp_path):
    run = make_run(tmp_path, "model.lora.targets=[attention,head]")
    keys = (
        "model.lora={}",
        f"model.warm_start={run / 'adapter'}",
        "rollout.engine=sglang",
        f"run_dir={tmp_path / 'new'}",
    )
    assert "no LoRA on head in SGLang" in nibble_command("train", "mario-tiny", *keys, status=2).stderr
    assert "has LoRA on head" in nibble_command("export", run, tmp_path / "out", "--as", "sglang", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "replays"), [("auto", False), ("bf16", True)])
def test_a_recipe_may_ask_for_them_and_each_has_a_canary(dtype, replays):
    targets = ("routers", "head", "embeddings")
    settings = model_settings(dtype=dtype, lora={"targets": targets})
    trainer = make_trainer(settings)
    assert trainer.projections() == [("embeddings", "embed_tokens"), ("routers", "gate"), ("head", "lm_head")]
    losses = [sft_update(trainer, [whole((3, 9, 4, 7, 5))], lr=1e-2)["train/loss"] for _ in range(3)]
    assert losses[-1] < losses[0] - 0.1
    with local_rollouts(settings, RolloutSettings(max_tokens=2, routing_replay=replays)) as rollouts:
        rollouts.prove_targets(LocalTrainer(trainer), targets)


def gradients_on(peers, cases):
    found = []
    for settings, layout in cases:
        trainer = make_trainer(settings, peers=peers, ranks=4, **layout)
        leave_gradient(trainer, [whole(IDS)])
        found.append(gathered(trainer, "gradient"))
        trainer.optim_step(1e-3)
    return found


@pytest.mark.slow
def test_four_ranks_give_pefts_gradients(tmp_path):
    cases, expected, experts, stages = [], [], dict(tp=2, ep=2, etp=2), dict(tp=2, pp=2)
    layouts = [stages, stages, experts, experts]
    for number, ((kind, changes, _), layout) in enumerate(zip(CASES.values(), layouts, strict=True)):
        peft, settings = save_everything(tmp_path / str(number), kind, **changes)
        cases.append((settings, layout))
        expected.append(gradients_in_peft(peft, tmp_path / str(number) / "gradients"))
    for found, gradients in zip(on_ranks(4, gradients_on, cases)[0], expected, strict=True):
        assert_same_gradients(found, gradients)
