import os

import pytest

from rl.process import prepare_model_process

prepare_model_process(use_gpu=bool(os.environ.get("NIBBLE_TEST_GPU")))  # Set by `make test-gpu`.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
os.environ.pop("RAY_ADDRESS", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("it needs a CUDA GPU: run `make test-gpu` on a machine that has one")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["WANDB_DATA_DIR"] = str(tmp_path_factory.mktemp("wandb"))  # Where it stages tables.


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    from tests.oracle import Oracle

    return Oracle(tmp_path_factory.mktemp("oracle"))
