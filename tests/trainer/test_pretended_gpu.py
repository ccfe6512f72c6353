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

from nibble.policy.settings import TARGETS
from nibble.rl.loop import sft_update
from nibble.rollout.engines.interface import Request, Sampling
from nibble.trainer import passes
from nibble.trainer.parallel import megatron_patches, process_group
from tests.support.builders import engine_like, make_trainer, model_settings, whole
from tests.support.models.oracle import random_ids
from tests.support.models.stock_models import make_stock, with_peft
from tests.support.training.pretended_gpu import GPU, compile_hooks, pretend_gpu
from tests.support.training.ranks import on_ranks
from tests.support.training.whole_job import TOKEN_BUDGET, run_whole_job
from tests.trainer.test_architectures import stored

pytestmark = pytest.mark.slow

SAMPLES = [whole((1, 2, 3, 4, 5))]
STEPS = ("forward_backward", "optim_step", "adapter_norms")
CHANGES = ("load_canary", "load_first_adapter", "start_stage", "restore", "forward", *STEPS)


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    return compile_hooks(tmp_path_factory.mktemp("hooks"))


class Leader:
    """Rank 0's trainer. It notes each call, and has the other ranks make it too, as the driver would."""

    def __init__(self, trainer, store, marks):
        """If `marks` is a folder, the state from which each pass starts is saved there."""
        self._trainer, self._store, self._marks, self.calls = trainer, store, marks, []

    def __getattr__(self, method):
        def call(*args):
            if self._marks and method in ("forward", "forward_backward"):
                (mark := self._marks / str(len(self.calls))).mkdir()
                self.save(mark)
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
    leader = Leader(trainer, store, folder if model.dtype == "bf16" else None)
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
    return [call for call in leader.calls if call[0] in (*CHANGES, "save")]


def replayed(peers, model, layout, calls):
    """So CPUs learn from the same episodes, and restore the GPU's checkpoint."""
    trainer, reports = make_trainer(model, TOKEN_BUDGET, peers=peers if layout else None, **layout), []
    stage = old_logprobs = None
    for method, args, _ in calls:
        if method == "start_stage":
            (stage,) = args
        if method == "forward_backward" and len(args) > 3 and args[3] is not None:
            args = (*args[:3], old_logprobs, *args[4:])  # A ratio is between two passes of one trainer.
        if method != "save":
            reports.append(getattr(trainer, method)(*args))
        else:  # Adam turns the rounding of a bf16 gradient into whole steps, so the two would drift apart.
            reports.append(trainer.restore(*args, stage) if model.dtype == "bf16" else None)
        if method == "forward":
            old_logprobs = reports[-1].logprobs
    return reports


def figures(calls, reports):
    found = {}
    for number, ((method, _, _), report) in enumerate(zip(calls, reports, strict=True)):
        if method == "forward_backward":
            found[f"{number}: {'DAPO' if 'pg_clipfrac' in report.means else 'SFT'} loss"] = report.means["loss"]
        elif method == "optim_step":
            found[f"{number}: gradient norm"] = report
        elif method == "adapter_norms":
            found[f"{number}: B norm"] = report["adapter/b_norm"]
    return found


@pytest.mark.parametrize(
    ("dtype", "quant", "experts", "layout"),
    [
        pytest.param("bf16", "nvfp4", "shared_outer", {}, id="one rank"),
        pytest.param("bf16", "nvfp4", "shared_outer", dict(ranks=2, tp=2, etp=2), id="tp and etp"),
        pytest.param("fp32", "nvfp4", "per_expert", dict(ranks=2, ep=2), id="dp and ep"),
        pytest.param("bf16", "nvfp4", "per_expert", dict(ranks=2, cp=2), id="cp"),
        pytest.param("fp32", "nf4", "per_expert", dict(ranks=2, pp=2), id="pp"),
    ],
)
def test_the_whole_job_takes_the_steps_that_cpus_take(hooks, tmp_path, dtype, quant, experts, layout):
    model, ranks = model_settings(dtype=dtype, quant=quant, lora={"experts": experts}), layout.get("ranks", 1)
    calls = on_ranks(ranks, whole_job_on_a_rank, hooks, model, layout, tmp_path)[0]
    assert {method for method, _, _ in calls} == {*CHANGES, "save"}
    found, alone = figures(calls, [report for _, _, report in calls]), figures(calls, replayed(None, model, {}, calls))
    if dtype == "fp32":
        assert found == pytest.approx(alone, rel=1e-3, abs=2e-4)
        return
    alike = figures(calls, on_ranks(ranks, replayed, model, layout, calls)[0]) if layout else alone
    assert found == pytest.approx(alike, rel=0.01, abs=2e-3)
    # Another layout's rounding sends a few tokens to other keys. That swamps DAPO's loss, whose terms nearly cancel.
    steady = [name for name in found if not name.endswith("DAPO loss")]
    assert list(map(found.get, steady)) == pytest.approx(list(map(alone.get, steady)), rel=0.15)


def outcome_of_a_step(settings):
    trainer = make_trainer(settings, recompute=True)
    trainer.check_packing()
    engine = engine_like(trainer, settings)
    (reply,) = engine.generate([Request(random_ids(14, 0), 0, 0)], Sampling(0.0, 3, frozenset()), "v1")
    samples = [whole(random_ids(20, 0) + random_ids(length, length)) for length in (3, 9)]
    report = sft_update(trainer, samples, 1e-3)
    return [report["train/loss"], report["train/grad_norm"], *reply.logprobs]


def outcomes_on_the_gpu(peers, hooks, models):
    sys.modules["fla"] = None  # Its kernels need a real one.
    pretend_gpu(hooks)
    return list(map(outcome_of_a_step, models))


def test_every_kind_of_layer_computes_what_the_cpu_does(hooks, tmp_path):
    stocks = {kind: make_stock(kind) for kind in ("gpt_oss", "qwen3_5_moe_text", "gemma4_text", "deepseek_v3")}
    models = [stored(tmp_path / kind, stock, with_peft(stock)) for kind, stock in stocks.items()]
    for model, found in zip(models, on_ranks(1, outcomes_on_the_gpu, hooks, models)[0], strict=True):
        assert found == pytest.approx(outcome_of_a_step(model), rel=1e-3), model.base


def step_with_a_cpu_tensor(peers, hooks, place):
    pretend_gpu(hooks)
    trainer = make_trainer(model_settings())
    if place == "forward":
        trainer.model.body.norm.register_forward_hook(lambda module, inputs, hidden: hidden * torch.ones(1))
    elif place == "backward":
        next(iter(trainer.adapter.parameters().values())).register_hook(lambda grad: grad * torch.ones(1))
    else:
        passes.sum_over_ranks = lambda tensor: process_group.sum_over_ranks(tensor.cpu())
    with pytest.raises(RuntimeError) as refusal:
        sft_update(trainer, SAMPLES, 1e-3)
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
        sft_update(trainer, SAMPLES, 1e-3)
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
    tests = Path(__file__).parents[1]
    texts = {path: path.read_text() for path in tests.rglob("test_*.py")}
    files = [path for path, text in texts.items() if re.search(r"mark\.gpu", text)]
    absent = ["ray", "sglang", "nes_py", "gym_super_mario_bros"]
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main())"
    command = [sys.executable, "-c", script, "--collect-only", "-q", "-m", "gpu", *files]
    collected = subprocess.run(command, cwd=tests.parent, capture_output=True, text=True)
    assert collected.returncode == 0, collected.stdout
    assert "test_the_whole_job" in collected.stdout
