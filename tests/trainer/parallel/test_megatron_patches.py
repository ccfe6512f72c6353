"""Training works with every patch, and fails without any one of them. One that an upgrade makes needless shows here."""

import contextlib
import os

import pytest
import torch
from megatron.core import jit
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.transformer.moe import moe_utils, token_dispatcher

from nibble.rl.loop import sft_update
from nibble.trainer.parallel import megatron_patches
from tests.support.builders import engine_like, make_trainer, model_settings, whole
from tests.support.training.ranks import on_ranks

NEED_RANKS = ("distributed", "synchronize", "is_current_stream_capturing")
PATCHES = [
    pytest.param(overlay, name, id=name)
    for overlay in (megatron_patches.TORCH, megatron_patches.CUDA)
    for name in vars(overlay)
    if not name.startswith("_") and name not in NEED_RANKS
]


def train_a_step():
    return sft_update(make_trainer(model_settings()), [whole((1, 2, 3))], lr=1e-3)


def test_the_patches_suffice_and_leave_torch_itself_alone():
    assert train_a_step()["adapter/b_norm"] > 0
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


def train_on_ranks_without(peers, owner, name, layout):
    if owner:
        delattr(getattr(megatron_patches, owner), name)
    else:
        del megatron_patches.FUNCTIONS[next(key for key in megatron_patches.FUNCTIONS if key[1] == name)]
    with pytest.raises((RuntimeError, AssertionError, TypeError, AttributeError, ValueError)):
        trainer = make_trainer(model_settings(), recompute=True, peers=peers, **layout)
        sft_update(trainer, [whole((1, 2, 3, 4, 5)), whole((6, 7))], lr=1e-3)
    os._exit(3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "layout"),
    [
        ("CUDA", "synchronize", dict(ranks=2, pp=2)),
        ("CUDA", "is_current_stream_capturing", dict(ranks=2, pp=2)),
        ("DISTRIBUTED", "all_gather", dict(ranks=2, etp=2)),
        (None, "maybe_move_tensor_to_cpu", dict(ranks=2, ep=2)),
    ],
)
def test_each_replacement_for_parallelism_is_needed(owner, name, layout):
    with pytest.raises(AssertionError, match="ended with status 3"):
        on_ranks(layout["ranks"], train_on_ranks_without, owner, name, layout)


def test_recompute_queues_nothing_for_a_gpu():
    """Megatron's own restores the GPU's random state, and with no GPU each restore would wait for ever."""
    trainer, before = make_trainer(model_settings(), recompute=True), len(torch.cuda._queued_calls)
    sft_update(trainer, [whole((1, 2, 3))], lr=1e-3)
    assert len(torch.cuda._queued_calls) == before


def test_cuda_type_names_are_needed(monkeypatch):
    monkeypatch.setattr(megatron_patches, "cuda_type_names", contextlib.nullcontext)
    with pytest.raises(TypeError, match=r"must be one of torch\.cuda"):
        train_a_step()


def graphs_compiled_before_and_after_patching(peers):
    graphs, counts = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for function in (torch.sin, torch.cos):
        jit.jit_fuser(function, backend=backend)(torch.ones(1))
        counts.append(len(graphs))
        megatron_patches.patch_for(torch.device("cuda"))
    return counts


@pytest.mark.slow
def test_megatron_would_compile_its_small_functions_for_a_gpu():
    assert on_ranks(1, graphs_compiled_before_and_after_patching) == [[1, 1]]


def scatters_of_width(width, compute):
    """Operators that a GPU runs with atomics, on rows of that width."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        compute()
    scatters = [event for event in profile.events() if event.name.startswith(("aten::scatter_add", "aten::index_add"))]
    return [event.name for event in scatters if event.input_shapes[0][-1] == width]


def test_experts_outputs_are_summed_without_atomics_which_megatron_would_use(monkeypatch):
    settings, ids = model_settings(matmul="portable"), (1, 2, 3, 4, 5)
    trainer = make_trainer(settings)
    engine, hidden = engine_like(trainer, settings), trainer.model.config.hidden_size
    assert not scatters_of_width(hidden, lambda: (trainer.score([ids]), engine.score(ids, "v1")))
    ours = trainer.score([ids])[0]
    monkeypatch.setattr(token_dispatcher, "unpermute", moe_utils.unpermute)
    assert scatters_of_width(hidden, lambda: trainer.score([ids]))
    assert trainer.score([ids])[0] == pytest.approx(ours, abs=1e-5)


@pytest.mark.parametrize("is_patched", [True, False])
def test_one_rank_sends_no_buffer_to_itself(is_patched, monkeypatch):
    trainer = make_trainer(model_settings())
    if not is_patched:
        monkeypatch.setattr(param_and_grad_buffer, "dist_all_gather_func", torch.distributed.all_gather_into_tensor)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sft_update(trainer, [whole((1, 2, 3))], lr=1e-3)
    assert any("gather" in event.name and "c10d" in event.name for event in profile.events()) != is_patched
