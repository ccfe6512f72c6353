"""What a run against the CPU server would not show about our plugins. It runs in SGLang's environment."""

import json
import os
import subprocess

import pytest

from nibble.rollout.engines.sglang.server import PLUGIN
from tests.support.paths import ROOT

VENV = ROOT / ".venv-sglang"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((VENV / ".installed-gpu").exists(), reason="the GPU build of SGLang has no plugin"),
]

# Importing SGLang takes most of the time, so one process makes every observation.
OBSERVE = """
import inspect, json, types
from sglang.srt.plugins import load_plugins
load_plugins()

import sgl_kernel, torch
from nibble_sglang_cpu.patching import replace
from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32
from sglang.srt.model_executor.model_runner_components import load_model_utils
from sglang.srt.server_args import prepare_server_args
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return str(error)

def refusal_of(flags):
    return error_of(prepare_server_args(f"--model-path . {flags}".split()).resolve_once)

saver = TorchMemorySaverAdapter.create(enable=True)
with saver.region("kv_cache"):
    cache = torch.zeros(3, dtype=torch.bfloat16)
with saver.region("weights"):
    weights = torch.zeros(3)
saver.pause("kv_cache")
saver.resume("kv_cache")

library = types.ModuleType("library")
library.kernel = lambda x, scale: x
seeds, positions = torch.tensor([0, 2**62 + 12345]).to(torch.uint64), torch.tensor([0, 70_000])
print(json.dumps({
    "cuda": refusal_of("--device cuda"),
    "lora": refusal_of("--device cpu --attention-backend torch_native --enable-lora --lora-backend triton_v2"),
    "kernel": error_of(sgl_kernel.rmsnorm),
    "gone": error_of(replace, library, "other", lambda x: x),
    "changed": error_of(replace, library, "kernel", lambda x: x),
    "cache is lost": bool(cache.isnan().all()),
    "weights": weights.tolist(),
    "load timer": load_model_utils.UNBALANCED_MODEL_LOADING_TIMEOUT_S,
    "it is used": "timedelta(seconds=UNBALANCED_MODEL_LOADING_TIMEOUT_S)" in inspect.getsource(load_model_utils),
    "hashes": murmur_hash32(seeds, positions, torch.tensor([0, 154_879])).tolist(),
}))
"""


def run_in_sglang(code, cpu_engine):
    assert (VENV / "bin/python").exists(), f"{VENV} is missing: run `make sglang`"
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SGLANG_")}
    variables |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(PLUGIN)}
    variables |= {} if cpu_engine is None else {"SGLANG_USE_CPU_ENGINE": cpu_engine}
    return subprocess.run([VENV / "bin/python", "-c", code], env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def observed():
    result = run_in_sglang(OBSERVE, cpu_engine="1")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("cpu_engine", [None, "0"])
def test_off_the_cpu_engine_the_plugin_touches_nothing(cpu_engine):
    code = """
import sys
from importlib.metadata import entry_points
entry_points(group="sglang.srt.plugins")["nibble_cpu"].load()()
print([name for name in sys.modules if name.startswith(("torch", "sglang", "nibble_sglang_cpu."))])
"""
    result = run_in_sglang(code, cpu_engine)
    assert result.stdout.strip() == "[]", result.stderr


def test_a_patch_that_fails_ends_the_process_though_sglang_would_catch_the_error():
    code = """
import sys, nibble_sglang_cpu
sys.modules["torch"] = None
try:
    nibble_sglang_cpu.install()
except Exception:
    pass
"""
    result = run_in_sglang(code, cpu_engine="1")
    assert result.returncode == 1
    assert "does not fit this SGLang" in result.stderr


def test_every_patch_fits_sglang_and_one_that_did_not_would_fail(observed):
    assert observed["gone"] == "library.other is gone"
    assert observed["changed"] == "library.kernel now takes ['x', 'scale']"


def test_the_cpu_engine_refuses_a_gpu_and_its_kernels(observed):
    assert "cannot honour --device cuda: pass --device cpu" in observed["cuda"]
    assert "pass --lora-backend torch_native" in observed["lora"]
    assert "sgl_kernel.rmsnorm is a compiled kernel" in observed["kernel"]


def test_a_released_cache_loses_its_contents_and_the_weights_keep_theirs(observed):
    assert observed["cache is lost"]
    assert observed["weights"] == [0, 0, 0]


def test_ranks_may_finish_loading_further_apart_than_nibble_waits(observed):
    assert observed["it is used"] and observed["load timer"] > 24 * 3600


def test_seeded_noise_is_murmur_hash_of_seed_position_and_token(observed):
    # From the mmh3 package: hash(struct.pack("<QII", seed, position, token), signed=False).
    assert observed["hashes"] == [[2167721464, 977520101], [1371054770, 1406914844]]
