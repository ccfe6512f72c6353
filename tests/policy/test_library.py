"""`nibble.load` in other people's training loops."""

import copy

import pytest
import torch
from accelerate import dispatch_model
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import Trainer, TrainingArguments

import nibble
from nibble.policy import library
from nibble.policy.layers.experts import RoutedExperts
from tests.support.builders import make_trainer, model_settings
from tests.support.engines.agreement import IDS, assert_same_logits, logits_of
from tests.support.models.stock_models import make_stock

FORMATS = ["nvfp4", "nf4"]


def packed_tensors(model):
    return [t for module in model.modules() if isinstance(module, RoutedExperts) for t in module.stacks.buffers()]


def test_it_is_frozen_and_differentiable_in_its_inputs(oracle):
    model = nibble.load(oracle.base, adapter=oracle.adapter)
    assert not any(parameter.requires_grad for parameter in model.parameters())
    embeddings = torch.randn(2, 30, 80, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(one(inputs_embeds=embeddings).logits.square().mean(), embeddings)[0]
        for one in (model, oracle.peft)
    )
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    prompt = torch.tensor([IDS])
    assert model.generate(prompt, max_new_tokens=5).equal(oracle.peft.generate(prompt, max_new_tokens=5))


@pytest.mark.parametrize("quant", FORMATS)
def test_peft_and_transformers_trainer_train_it_save_it_and_load_it(tmp_path, quant):
    targets = ["q_a_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    model = get_peft_model(
        nibble.load("tiny-glm", quant), LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM")
    )
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 2 * 2 * len(targets)
    before = [tensor.clone() for tensor in packed_tensors(model)]
    arguments = TrainingArguments(
        tmp_path,
        max_steps=12,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=12,
        gradient_checkpointing=True,
        use_cpu=True,
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": list(IDS), "labels": list(IDS)}] * 2)
    with pytest.warns(UserWarning, match="not the routed experts"):
        trainer.train()
    assert trainer.state.log_history[11]["loss"] < 0.8 * trainer.state.log_history[0]["loss"]
    assert all(map(torch.equal, before, packed_tensors(model)))
    assert all("lora_" in name for name in load_file(tmp_path / "checkpoint-12" / "adapter_model.safetensors"))
    assert_same_logits(
        PeftModel.from_pretrained(nibble.load("tiny-glm", quant), tmp_path / "checkpoint-12"), model.eval()
    )
    assert_same_logits(nibble.load("tiny-glm", quant, tmp_path / "checkpoint-12"), model)


@pytest.mark.filterwarnings("ignore:.*no parameter was matched")
def test_peft_cannot_leave_out_the_experts_in_silence(oracle):
    with pytest.raises(nibble.InputError, match=r"cannot reach packed experts.*nibble\.load\(adapter"):
        logits_of(PeftModel.from_pretrained(nibble.load(oracle.base), oracle.adapter))


@pytest.mark.parametrize("quant", FORMATS)
def test_a_cast_leaves_the_experts_as_they_are_and_a_move_takes_everything(quant):
    model = nibble.load("tiny-glm", quant)
    expected, before = logits_of(model), [tensor.clone() for tensor in packed_tensors(model)]
    assert (logits_of(model.to(torch.bfloat16)) - expected).abs().median() < 0.2
    assert all(map(torch.equal, before, packed_tensors(model.float())))
    model.to("meta")
    held = [value for module in model.modules() for value in vars(module).values() if isinstance(value, torch.Tensor)]
    assert all(tensor.is_meta for tensor in [*held, *model.parameters(), *model.buffers()])


@pytest.mark.parametrize("quant", FORMATS)
def test_the_state_dict_holds_the_whole_model(tmp_path, quant):
    make_trainer(model_settings()).save(tmp_path)
    model = nibble.load("tiny-glm", quant, tmp_path / "adapter")
    with pytest.warns(UserWarning, match="from_pretrained would leave them random"):
        model.save_pretrained(tmp_path / "whole")
    save_file(model.state_dict(), tmp_path / "state.safetensors")
    other = copy.deepcopy(model)
    for tensor in other.state_dict().values():
        tensor.zero_()
    other.load_state_dict(load_file(tmp_path / "state.safetensors"))
    assert logits_of(other).equal(logits_of(model))


@pytest.mark.parametrize("kind", ["glm_moe_dsa", "qwen3_moe", "granitemoe"])
def test_it_runs_in_bf16_and_under_autocast(tmp_path, kind):
    make_stock(kind).save_pretrained(tmp_path)
    model = nibble.load(tmp_path)
    with torch.autocast("cpu"):
        autocast = logits_of(model)
    for logits in (autocast, logits_of(nibble.load(tmp_path, dtype=torch.bfloat16))):
        assert logits.dtype == torch.bfloat16 and (logits - logits_of(model)).abs().median() < 0.03


def test_the_experts_sync_with_the_host_once_a_layer(oracle):
    syncs = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in (
                "tolist",
                "item",
                "nonzero",
                "unique",
                "bincount",
                "__int__",
                "__bool__",
                "__index__",
            ):
                syncs.append(function.__name__)
            return function(*args, **kwargs or {})

    experts = nibble.load(oracle.base, adapter=oracle.adapter).model.layers[1].mlp.experts
    rows, (weights, choices) = torch.randn(300, 80, requires_grad=True), torch.rand(300, 6).topk(2)
    with Watch():
        experts(rows, choices, weights).sum().backward()
    assert syncs == ["tolist"]


def layers_on(second):
    outer = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"], "cpu")
    return outer | dict.fromkeys(["model.layers.2", "model.layers.3", "model.norm", "lm_head"], second)


def test_device_map_places_each_layer_with_its_experts_and_its_lora(oracle):
    model = nibble.load(oracle.base, adapter=oracle.adapter, device_map=layers_on("meta"))
    for index, layer in enumerate(model.model.layers):
        assert {tensor.is_meta for tensor in layer.state_dict().values()} == {index >= 2}
    for device_map in (layers_on("cpu:0"), "auto", "sequential", torch.device("cpu")):
        assert_same_logits(
            nibble.load(oracle.base, "auto", oracle.adapter, torch.float32, device_map).cpu(), oracle.peft
        )


def test_the_hooks_that_carry_activations_between_devices_keep_the_lora(oracle):
    model = nibble.load(oracle.base, adapter=oracle.adapter)
    assert_same_logits(dispatch_model(model, layers_on("cpu"), main_device="cpu", force_hooks=True), oracle.peft)


@pytest.mark.parametrize("quant", [*FORMATS, "none"])
def test_an_automatic_map_is_planned_from_the_packed_size(quant, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        library,
        "infer_auto_device_map",
        lambda model, *a, **k: sizes.append(model.get_memory_footprint()) or {"": "cpu"},
    )
    assert [nibble.load("tiny-glm", quant, device_map="auto").get_memory_footprint()] == sizes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quant": "int4"}, "quant"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"device_map": {"model": "cpu"}}, "no device for lm_head"),
        ({"device_map": {"": "disk"}}, "does not fit in memory"),
        ({"adapter": "absent"}, "absent is not an adapter"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(nibble.InputError, match=message):
        nibble.load("tiny-glm", **arguments)
