import hashlib
import json

import pytest
import safetensors.torch
import torch
from transformers import AutoTokenizer

from tests.support.builders import tiny_glm
from tests.support.models.oracle import stored_in

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


def test_tiny_glm_is_the_same_everywhere_and_in_every_release():
    """Stored adapters were trained on these very bytes and token ids."""
    folder = tiny_glm()
    assert (
        hashlib.sha256(safetensors.torch.save(stored_in(folder), {"format": "pt"})).hexdigest()[:16]
        == "a809dd1baa96d245"
    )
    vocabulary = sorted(AutoTokenizer.from_pretrained(folder).get_vocab().items())
    assert hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16] == "61ea577ecc13cca2"


def test_tiny_glm_is_in_modelopts_layout_with_one_global_scale_for_gate_and_up():
    stored = stored_in(tiny_glm())
    layout = {name.removeprefix(EXPERT): (t.dtype, tuple(t.shape)) for name, t in stored.items() if EXPERT in name}
    assert layout == {
        "": (torch.uint8, (32, 32)),
        "_scale": (torch.float8_e4m3fn, (32, 4)),
        "_scale_2": (torch.float32, ()),
    }
    assert stored[f"{EXPERT}_scale_2"] == stored[f"{EXPERT}_scale_2".replace("up_proj", "gate_proj")]


@pytest.mark.parametrize("text", ["speed:-1 falling y:3 >", "naïve 日本語 🍄\n\ttwo  spaces ", "running, jumpy ; 's"])
def test_tiny_glms_tokenizer_gives_any_text_back(text):
    tokenizer = AutoTokenizer.from_pretrained(tiny_glm())
    assert tokenizer.decode(tokenizer.encode(text)) == text
