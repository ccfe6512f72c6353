"""Training works with every patch, and fails without any one of them. One that an upgrade makes needless shows here."""

import contextlib

import pytest
import torch

from tests.builders import make_trainer, model_settings, whole
from trainer import megatron_patches

PATCHES = [
    pytest.param(overlay, name, id=name)
    for overlay in (megatron_patches.TORCH, megatron_patches.CUDA)
    for name in vars(overlay)
    if not name.startswith("_")
]


def train_a_step():
    return make_trainer(model_settings()).sft_step([whole((1, 2, 3))], lr=1e-3)


def test_the_patches_suffice_and_leave_torch_itself_alone():
    assert train_a_step().b_norm > 0
    assert torch.cuda.current_device.__module__ == "torch.cuda"
    assert torch.nn.Parameter(torch.zeros(1)).type() == "torch.FloatTensor"


@pytest.mark.parametrize(("overlay", "name"), PATCHES)
def test_each_replacement_is_needed(overlay, name, monkeypatch):
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    train_a_step()
    monkeypatch.setattr(MoEAlltoAllTokenDispatcher, "cuda_dtoh_stream", None)  # It is made once in a process.
    monkeypatch.delattr(overlay, name)
    with pytest.raises((RuntimeError, AssertionError, TypeError, AttributeError)):
        train_a_step()


def test_cuda_type_names_are_needed(monkeypatch):
    monkeypatch.setattr(megatron_patches, "cuda_type_names", contextlib.nullcontext)
    with pytest.raises(TypeError, match=r"must be one of torch\.cuda"):
        train_a_step()


def test_megatron_still_compiles_its_small_functions():
    from megatron.core import jit

    assert jit.jit_fuser is torch.compile
