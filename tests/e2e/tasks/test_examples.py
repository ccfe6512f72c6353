import re
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, ByT5Tokenizer

import nibble
from nibble.policy.base.source import find_source
from tests.support.paths import ROOT

IMAGE_PROJECTOR = str(ROOT / "examples" / "image_projector.py")


@pytest.mark.slow
@pytest.mark.parametrize("names_a_folder", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_image_projector_learns_to_caption(names_a_folder, monkeypatch, capsys):
    arguments = [str(find_source("tiny-glm").folder)] if names_a_folder else []
    monkeypatch.setattr(sys, "argv", [IMAGE_PROJECTOR, *arguments])

    runpy.run_path(IMAGE_PROJECTOR, run_name="__main__")

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize("quant", ["nvfp4", "nf4"])
def test_the_projectors_gradient_points_the_same_way_as_through_the_unquantized_model(quant):
    example = SimpleNamespace(**runpy.run_path(IMAGE_PROJECTOR))
    stock = AutoModelForCausalLM.from_pretrained(find_source("tiny-glm").folder, dtype=torch.float32)
    packed = nibble.load("tiny-glm", quant)

    def gradient(model, seed):
        torch.manual_seed(seed)
        projector = example.make_projector(model.config.hidden_size)
        loss = example.caption_loss(model, ByT5Tokenizer(), projector, *example.make_batch())
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(projector.parameters()))])

    for seed in range(10):
        cosine = torch.cosine_similarity(gradient(packed, seed), gradient(stock, seed), dim=0)
        assert 0.98 <= cosine < 0.9999  # Any closer, and nothing was quantized.
