import os

import pytest

from rl.process import prepare_model_process

prepare_model_process()
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    from tests.oracle import Oracle

    return Oracle(tmp_path_factory.mktemp("oracle"))
