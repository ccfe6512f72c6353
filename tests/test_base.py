"""Reading bases, and making tiny-glm."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from policy.base import Base
from policy.errors import InputError
from policy.locate import locate_base
from tests.builders import make_trainer, model_settings

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(locate_base("tiny-glm"), tmp_path / "base")


def test_tiny_glm_is_the_same_everywhere_and_in_every_release():
    """Stored adapters were trained on these very bytes and token ids."""
    folder = locate_base("tiny-glm")
    assert hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()[:16] == "a809dd1baa96d245"
    vocabulary = sorted(AutoTokenizer.from_pretrained(folder).get_vocab().items())
    assert hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16] == "61ea577ecc13cca2"


def test_tiny_glm_is_in_modelopts_layout_with_one_global_scale_for_gate_and_up():
    stored = load_file(locate_base("tiny-glm") / "model.safetensors")
    layout = {name.removeprefix(EXPERT): (t.dtype, tuple(t.shape)) for name, t in stored.items() if EXPERT in name}
    assert layout == {
        "": (torch.uint8, (32, 32)),
        "_scale": (torch.float8_e4m3fn, (32, 4)),
        "_scale_2": (torch.float32, ()),
    }
    assert stored[f"{EXPERT}_scale_2"] == stored[f"{EXPERT}_scale_2".replace("up_proj", "gate_proj")]


@pytest.mark.parametrize("text", ["speed:-1 falling y:3 >", "naïve 日本語 🍄\n\ttwo  spaces ", "running, jumpy ; 's"])
def test_tiny_glms_tokenizer_gives_any_text_back(text):
    tokenizer = AutoTokenizer.from_pretrained(locate_base("tiny-glm"))
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_stored_bytes_are_taken_as_they_are(folder):
    stack = Base(str(folder)).read_experts("model.layers.1.mlp.experts", [5, 3]).stacks["up_proj"]
    stored = load_file(folder / "model.safetensors")
    assert stack.codes[1].equal(stored[EXPERT])
    assert stack.scales[1].equal(stored[f"{EXPERT}_scale"].view(torch.uint8))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EXPERT}_scale_2": None}, f"lacks 1 tensors, such as {EXPERT}_scale_2"),
        ({"lm_head.weight_scale": torch.ones(1)}, "unexpected tensors, such as lm_head.weight_scale"),
        ({EXPERT: torch.ones(32, 64)}, rf"{EXPERT} is F32 \[32, 64\], not U8 \[32, 32\]"),
        ({"model.norm.weight": torch.full((64,), torch.nan)}, "model.norm.weight holds NaN"),
        ({f"{EXPERT}_scale": torch.full((32, 4), torch.nan).to(torch.float8_e4m3fn)}, "NaN or negative scale"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(folder, changes, message):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        make_trainer(model_settings(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "is a llama model"),
        ({"quantization_config": None}, "stored with no quantization"),
        ({"norm_topk_prob": False}, "norm_topk_prob is False"),
        ({"n_group": 2}, "n_group is 2"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(folder, changes, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        make_trainer(model_settings(folder))


def test_a_truncated_or_missing_file_is_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"model\.safetensors is not a whole safetensors file"):
        Base(str(folder))
    weights.unlink()
    with pytest.raises(InputError, match=r"model\.safetensors is missing"):
        Base(str(folder))


def test_a_hub_id_is_read_from_the_hubs_cache(folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--someone--tiny", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert Base("someone/tiny").config.hidden_size == 64
    with pytest.raises(InputError, match="the hub did not give it"):
        Base("someone/absent")
