"""The start-up checks of gated delta nets, and their way to flash-linear-attention."""

import inspect
from dataclasses import replace

import pytest
import torch
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe
from transformers.models.qwen3_next import modeling_qwen3_next

from nibble.core.errors import CheckFailed
from nibble.policy.layers.sequences import PackLayout
from nibble.policy.models.anatomy import Mixer
from nibble.trainer.model.delta_nets import SampleBySample, check_delta_rule
from tests.support.builders import make_trainer
from tests.support.models.stock_models import make_stock
from tests.trainer.test_architectures import stored

QWEN_3_5 = Mixer("delta_net", 32, 16, 128, 128)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_recurrent_layer_that_runs_on_into_the_next_sample_is_caught(tmp_path, monkeypatch, dtype):
    trainer = make_trainer(stored(tmp_path, make_stock("qwen3_5_text"), dtype=dtype))
    trainer.check_packing()
    monkeypatch.setattr(SampleBySample, "forward", lambda self, hidden_states, **_: self.recurrent(hidden_states))
    with pytest.raises(CheckFailed, match="gradient reaches its neighbours"):
        trainer.check_packing()


def test_positions_that_run_on_through_a_pack_are_caught(tmp_path, monkeypatch):
    trainer, layout_of = make_trainer(stored(tmp_path, make_stock("qwen3_5_text"))), PackLayout.of

    def numbered_through(lengths, parents):
        return replace(layout_of(lengths, parents), positions=torch.arange(int(lengths.sum())))

    monkeypatch.setattr(PackLayout, "of", numbered_through)
    with pytest.raises(CheckFailed, match="between one pack and several"):
        trainer.check_packing()


def test_a_kernel_with_the_right_output_and_a_wrong_gradient_is_caught(monkeypatch):
    check_delta_rule(QWEN_3_5, torch.bfloat16, torch.device("cpu"))
    right = modeling_qwen3_next.torch_chunk_gated_delta_rule

    def wrong_in_bf16(q, k, v, **others):
        return right(q, 2 * k - k.detach() if k.dtype == torch.bfloat16 else k, v, **others)

    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", wrong_in_bf16)
    with pytest.raises(CheckFailed, match="dk is off"):
        check_delta_rule(QWEN_3_5, torch.bfloat16, torch.device("cpu"))


@pytest.mark.parametrize("modeling", [modeling_qwen3_5_moe, modeling_qwen3_next])
@pytest.mark.parametrize("name", ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"])
def test_transformers_finds_the_gpus_kernels_and_they_take_its_arguments(modeling, name):
    """It would go on without a kernel that fails to import, and it drops any argument that a kernel does not name."""
    function = getattr(modeling, name)
    if isinstance(function, torch.nn.Module):  # The `kernels` package wraps it in one.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    bound = inspect.getclosurevars(function).nonlocals
    assert bound["implementation"].__module__.startswith("fla.") and "cuda" in bound["supported_devices"]
    assert {"g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"} <= {
        *bound["applicable_params"]
    }
