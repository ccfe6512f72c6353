"""The CUDA branch of the trainer and of the embedded engine, on a pretended GPU. Each test has processes of its own."""

import pickle
import re
import subprocess
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer import clip_grads
from megatron.core.utils import local_multi_tensor_l2_norm

from policy.settings import TARGETS
from tests.builders import make_trainer, model_settings, whole
from tests.pretended_gpu import GPU, compile_hooks, pretend_gpu
from tests.ranks import on_ranks
from tests.whole_job import TOKEN_BUDGET, run_whole_job
from trainer import megatron_patches, passes, process_group

pytestmark = pytest.mark.slow

SAMPLES = [whole((1, 2, 3, 4, 5))]
STEPS = ("sft_step", "dapo_step")
CHANGES = ("load_canary", "load_first_adapter", "start_stage", "restore", *STEPS)


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    return compile_hooks(tmp_path_factory.mktemp("hooks"))


class Leader:
    """Rank 0's trainer. It notes each call, and has the other ranks make it too, as the driver would."""

    def __init__(self, trainer, store):
        self._trainer, self._store, self.calls = trainer, store, []

    def __getattr__(self, method):
        def call(*args):
            self._store.set(str(len(self.calls)), pickle.dumps((method, args)))
            self.calls.append((method, args, result := result_of(self._trainer, method, args)))
            return result

        return call

    def dismiss(self):
        self._store.set(str(len(self.calls)), pickle.dumps(None))


def follow(trainer, store):
    count = 0
    while call := pickle.loads(store.get(str(count))):
        result_of(trainer, *call)
        count += 1


def result_of(trainer, method, args):
    result = getattr(trainer, method)(*args)
    return list(result) if isinstance(result, Iterator) else result


def whole_job_on_a_rank(peers, hooks, model, layout, folder):
    gpu, store = pretend_gpu(hooks), dist.FileStore(str(folder / "calls"))
    trainer = make_trainer(model, TOKEN_BUDGET, recompute=True, peers=peers if layout else None, **layout)
    leader = Leader(trainer, store)
    if peers.rank == 0:
        run_whole_job(leader, model, folder, proved=() if layout else ("experts",))
        leader.dismiss()
    else:
        follow(trainer, store)

    assert all(tensor.is_cuda for tensor in trainer.model.parameters())
    assert gpu.communicators == gpu.used
    assert len(gpu.used) <= 10 < 20 <= len(gpu.groups)
    backends = [group._get_backend(GPU) for group in dist.distributed_c10d._world.pg_map]
    assert {backend.options._timeout for backend in backends} == {timedelta(minutes=15)}
    return [call for call in leader.calls if call[0] in CHANGES]


@pytest.mark.parametrize(
    ("dtype", "quant", "experts", "layout"),
    [
        pytest.param("bf16", "nvfp4", "shared_outer", {}, id="one rank"),
        pytest.param("bf16", "nvfp4", "shared_outer", dict(ranks=2, tp=2, etp=2), id="tp and etp"),
        pytest.param("fp32", "nvfp4", "per_expert", dict(ranks=2, ep=2), id="dp and ep"),
        pytest.param("fp32", "nf4", "per_expert", dict(ranks=2, pp=2), id="pp"),
    ],
)
def test_the_whole_job_takes_the_steps_that_one_cpu_takes(hooks, tmp_path, dtype, quant, experts, layout):
    model = model_settings(dtype=dtype, quant=quant, lora={"experts": experts})
    on_cpu = make_trainer(model)
    tolerance = {"bf16": 0.15, "fp32": 1e-3}[dtype]  # In bf16, rounding sends a few tokens to other keys and experts.
    calls = on_ranks(layout.get("ranks", 1), whole_job_on_a_rank, hooks, model, layout, tmp_path)[0]
    assert {method for method, _, _ in calls} == set(CHANGES)
    for method, args, report in calls:  # So the CPU learns from the same episodes, and restores the GPU's checkpoint.
        expected = getattr(on_cpu, method)(*args)
        if method in STEPS:
            for figure in ("loss", "grad_norm", "b_norm"):
                assert getattr(report, figure) == pytest.approx(
                    getattr(expected, figure), rel=tolerance, abs=tolerance / 5
                )


def step_with_a_cpu_tensor(peers, hooks, place):
    pretend_gpu(hooks)
    trainer = make_trainer(model_settings())
    if place == "forward":
        trainer.model.decoder.register_forward_hook(lambda module, inputs, hidden: hidden * torch.ones(1))
    elif place == "backward":
        next(iter(trainer.adapter.parameters().values())).register_hook(lambda grad: grad * torch.ones(1))
    else:
        passes.sum_over_ranks = lambda tensor: process_group.sum_over_ranks(tensor.cpu())
    with pytest.raises(RuntimeError) as refusal:
        trainer.sft_step(SAMPLES, 1e-3)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("place", "message"), [("forward", "same device"), ("backward", "same device"), ("collective", "NCCL takes only")]
)
def test_a_planted_cpu_tensor_is_refused(hooks, place, message):
    assert message in on_ranks(1, step_with_a_cpu_tensor, hooks, place)[0]


def waits_by_lora_tensors(peers, hooks, is_patched):
    gpu, waits = pretend_gpu(hooks), {}
    for targets in (("experts",), TARGETS):
        trainer = make_trainer(model_settings(lora={"targets": targets}))
        if not is_patched:
            clip_grads.l2_norm_impl = local_multi_tensor_l2_norm
        gpu.waits.clear()
        trainer.load_first_adapter()
        trainer.sft_step(SAMPLES, 1e-3)
        waits[len(trainer.adapter.parameters())] = gpu.waits.copy()
    return waits


def test_the_host_waits_no_more_often_with_more_lora_tensors(hooks):
    (few, with_few), (many, with_many) = on_ranks(1, waits_by_lora_tensors, hooks, True)[0].items()
    assert many > 4 * few
    assert with_many == with_few


def test_megatrons_own_gradient_norm_would_wait_for_each_tensor(hooks):
    (few, with_few), (many, with_many) = on_ranks(1, waits_by_lora_tensors, hooks, False)[0].items()
    assert with_many.total() - with_few.total() == many - few


def communicators_without_the_patch(peers, hooks):
    gpu = pretend_gpu(hooks)
    megatron_patches._lazy_nccl_options = parallel_state.get_nccl_options
    make_trainer(model_settings())
    return len(gpu.communicators)


def test_megatron_would_make_a_communicator_for_every_group(hooks):
    assert "instead of when the group is bound" in dist.ProcessGroupNCCL.Options.__doc__  # What `lazy_init` changes.
    assert on_ranks(1, communicators_without_the_patch, hooks)[0] >= 20


def test_the_gpu_tests_of_policy_trainer_and_engine_need_no_ray_no_sglang_and_no_emulator():
    tests = Path(__file__).parent
    texts = {path: path.read_text() for path in tests.glob("test_*.py")}
    files = [path for path, text in texts.items() if re.search(r"mark\.gpu", text)]
    absent = ["ray", "sglang", "nes_py", "gym_super_mario_bros"]
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main())"
    command = [sys.executable, "-c", script, "--collect-only", "-q", "-m", "gpu", *files]
    collected = subprocess.run(command, cwd=tests.parent, capture_output=True, text=True)
    assert collected.returncode == 0, collected.stdout
    assert "test_the_whole_job" in collected.stdout
