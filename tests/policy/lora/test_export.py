"""Exports, read back by stock PEFT and transformers."""

import json
import shutil
import warnings

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config

import nibble
from nibble.policy.settings import TARGETS
from nibble.rl.recipe.job import training_job
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.store.run_folder import RunFolder
from tests.policy.lora.test_peft_import import OPTIONS, save_with_peft
from tests.support.builders import make_trainer, nibble_command, same_bits, tiny_glm
from tests.support.engines.agreement import assert_same_logits
from tests.support.models import foreign
from tests.support.models.oracle import as_served, stock_model_of, stored_in
from tests.support.models.stock_models import make_stock

UNLIKE_KINDS = ("llama", "qwen3_moe", "granitemoe", "gpt_oss")


def make_run(folder, *overrides):
    """A run folder whose adapter is the warm start, or else random."""
    recipe = load_recipe("mario-tiny", [f"run_dir={folder / 'run'}", "model.lora={}", *overrides])
    job = training_job(recipe)
    trainer, run = make_trainer(job.model), RunFolder(job.recipe)
    if not recipe.model.warm_start:
        trainer.load_canary(TARGETS)
    with run.opened():
        run.write_recipe()
        run.save_checkpoint("sft", 1, trainer.save)
    return run.path


def imported_run(folder):
    return make_run(
        folder, f"model.base={folder / 'base'}", f"model.warm_start={folder / 'adapter'}", "model.quant=none"
    )


def export(run, layout):
    nibble_command("export", run, run.parent / layout, "--as", layout)
    return run.parent / layout


def in_stock_peft(model, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected|no parameter|no module|did not match).*")
        return PeftModel.from_pretrained(model, folder)


@pytest.mark.parametrize("experts", ["per_expert", "shared_outer"])
def test_stock_peft_gives_our_logits(oracle, tmp_path, experts):
    run = make_run(tmp_path, f"model.base={oracle.base}", f"model.lora.experts={experts}", "model.lora.rank=3")
    ours = nibble.load(oracle.base, adapter=run / "adapter")
    assert_same_logits(in_stock_peft(stock_model_of(oracle.base), export(run, "peft")), ours)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in UNLIKE_KINDS), *(("glm_moe_dsa", options) for options in OPTIONS.values())],
    ids=[*UNLIKE_KINDS, *OPTIONS],
)
def test_import_then_export_changes_no_value(tmp_path, kind, options):
    expected = save_with_peft(tmp_path, kind, **options)
    run = imported_run(tmp_path)
    folder = export(run, "peft")
    assert same_bits({name: t.float() for name, t in stored_in(folder).items()}, stored_in(tmp_path / "adapter"))
    assert_same_logits(in_stock_peft(make_stock(kind), folder), expected)

    # SGLang reads one rank and one alpha, and needs all of the projections that it fuses.
    folder = export(run, "sglang")
    config = json.loads((folder / "adapter_config.json").read_text())
    assert not {"use_rslora", "rank_pattern", "alpha_pattern"} & config.keys()
    assert {t.shape[-2] for name, t in stored_in(folder).items() if "lora_A" in name} == {config["r"]}
    for name in stored_in(folder):
        assert name.replace("gate_proj", "up_proj").replace(".q_a_proj", ".kv_a_proj_with_mqa") in stored_in(folder)
    assert_same_logits(nibble.load(tmp_path / "base", "none", folder), expected)


def test_two_as_for_gate_and_up_become_twice_the_rank(tmp_path):
    expected = foreign.save_per_expert_adapter(make_stock("glm_moe_dsa"), tmp_path)
    assert_same_logits(in_stock_peft(make_stock("glm_moe_dsa"), export(imported_run(tmp_path), "peft")), expected)


def test_sglang_gets_stacked_experts_and_the_user_its_flag(tmp_path):
    run = make_run(tmp_path, "model.lora={rank: 4, experts: shared_outer}")
    assert "--experts-shared-outer-loras" in nibble_command("export", run, tmp_path / "out", "--as", "sglang").stderr
    prefix = "base_model.model.model.layers.1.mlp.experts."
    assert {
        name.removeprefix(prefix): t.shape for name, t in stored_in(tmp_path / "out").items() if prefix in name
    } == {
        **{f"{half}_proj.lora_A.weight": (1, 4, 64) for half in ("gate", "up")},
        **{f"{half}_proj.lora_B.weight": (8, 32, 4) for half in ("gate", "up")},
        "down_proj.lora_A.weight": (8, 4, 32),
        "down_proj.lora_B.weight": (1, 64, 4),
    }


def test_an_export_for_sglang_says_which_mlps_it_leaves_out(tmp_path):
    run = make_run(tmp_path, "model.lora.targets=[shared_experts]")
    assert_same_logits(*(nibble.load("tiny-glm", adapter=one) for one in (export(run, "sglang"), run / "adapter")))


def load_whole(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values())
    return as_served(model)


def assert_within_one_rounding(found, expected, step):
    """The order of an fp32 sum decides a few roundings."""
    for name, tensor in expected.state_dict().items():
        torch.testing.assert_close(found.state_dict()[name], tensor, rtol=step, atol=1e-5, msg=name)
        assert (found.state_dict()[name] - tensor).abs().gt(1e-6 * tensor.abs()).float().mean() < 0.002, name


# To the last bit, for each way of storing experts. The tests of published layouts merge every family.
ROUNDED = ("glm_moe_dsa", "qwen3_moe", "granitemoe", "llama")


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in (*ROUNDED, "gpt_oss")), (ROUNDED[0], OPTIONS["patterns"])]
)
def test_merged_bf16_is_pefts_merge_rounded_once(tmp_path, kind, options):
    expected = save_with_peft(tmp_path, kind, **options).merge_and_unload().bfloat16()
    folder = export(imported_run(tmp_path), "merged-bf16")
    assert_within_one_rounding(load_whole(folder), expected.float(), 2**-7)
    assert {t.dtype for name, t in stored_in(folder).items() if "down_proj" in name or "linear" in name} == {
        torch.bfloat16
    }


@pytest.mark.parametrize("experts", ["per_expert", "shared_outer"])
def test_a_merge_is_into_the_four_bit_base_that_was_trained_on(tmp_path, experts):
    run = make_run(tmp_path, f"model.lora.experts={experts}")
    expected = in_stock_peft(stock_model_of(tiny_glm()), export(run, "peft")).merge_and_unload().bfloat16().float()
    assert_within_one_rounding(load_whole(export(run, "merged-bf16")), expected, 2**-7)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged-bf16").encode("run")


def test_a_merge_has_the_chat_template_that_it_was_trained_under(tmp_path):
    (tmp_path / "own.jinja").write_text("{% for turn in messages %}<{{ turn.content }}>{% endfor %}")
    folder = export(make_run(tmp_path, f"chat.template={tmp_path / 'own.jinja'}"), "merged-bf16")
    said = [{"role": "user", "content": "run"}]
    assert AutoTokenizer.from_pretrained(folder).apply_chat_template(said, tokenize=False) == "<run>"


@pytest.mark.parametrize("kind", ROUNDED)
def test_merged_fp8_is_pefts_merge_rounded_in_blocks(tmp_path, kind, monkeypatch):
    wide = {"hidden_size": 256} | ({"intermediate_size": 192} if kind == "llama" else {})
    monkeypatch.setattr("tests.policy.lora.test_peft_import.make_stock", lambda kind: make_stock(kind, **wide))
    expected = save_with_peft(tmp_path, kind).merge_and_unload()
    for name, tensor in expected.state_dict().items():
        # transformers would misread the blocks of a side of 160 or 192, and drop the scales of Granite's experts.
        is_misread = bool({160, 192} & {*tensor.shape}) or "block_sparse_moe" in name
        if not name.endswith(("proj", "proj.weight", "mqa.weight")) or "indexer" in name or is_misread:
            tensor.copy_(tensor.bfloat16())
            continue
        matrices = tensor if tensor.ndim == 3 else [tensor]
        is_split = name.endswith("gate_up_proj")
        for matrix in (half for whole in matrices for half in whole.chunk(1 + is_split)):
            matrix.copy_(foreign.fp8(matrix, (128, 128))[1])
    folder = export(imported_run(tmp_path), "merged-fp8")
    found = load_whole(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert_within_one_rounding(found, expected, 2**-3)
    assert_same_logits(nibble.load(folder, "none"), found)


def test_only_a_merge_needs_the_base_and_it_must_be_the_same(oracle, tmp_path):
    base = shutil.copytree(tiny_glm(), tmp_path / "base")
    run = make_run(tmp_path, f"model.base={base}")
    base.rename(tmp_path / "moved")
    export(run, "peft")
    merge = ["export", run, tmp_path / "out", "--as", "merged-bf16"]
    assert "not a folder" in nibble_command(*merge, status=2).stderr
    assert "other weights" in nibble_command(*merge, "--base", oracle.base, status=2).stderr
    nibble_command(*merge, "--base", tmp_path / "moved")


@pytest.mark.parametrize("layout", ["peft", "sglang", "merged-bf16", "merged-fp8"])
def test_a_damaged_run_is_refused_and_nothing_is_written(tmp_path, layout):
    run = make_run(tmp_path)
    shutil.rmtree(run / "checkpoints")  # So no checksum shows the damage first.
    tensors, name = stored_in(run / "adapter"), "model.layers.1.self_attn.o_proj.lora_B.weight"
    for damaged in ({n: t for n, t in tensors.items() if n != name}, tensors | {name: tensors[name] * torch.nan}):
        save_file(damaged, run / "adapter" / "adapter.safetensors")
        assert name in nibble_command("export", run, tmp_path / "out", "--as", layout, status=2).stderr
    save_file({n: t for n, t in tensors.items() if "experts.up_proj" not in n}, run / "adapter" / "adapter.safetensors")
    assert "tensors" in nibble_command("export", run, tmp_path / "out", "--as", layout, status=2).stderr
    halved = {n: (t[..., :8, :] if "lora_A" in n else t[..., :8]).contiguous() for n, t in tensors.items()}
    save_file(halved, run / "adapter" / "adapter.safetensors")
    assert "model.layers.0." in nibble_command("export", run, tmp_path / "out", "--as", layout, status=2).stderr
    assert "not a run folder" in nibble_command("export", tmp_path, tmp_path / "out", "--as", layout, status=2).stderr
    assert list(tmp_path.iterdir()) == [run]
