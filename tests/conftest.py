"""Every test runs in an empty folder, with an empty home, and with none of the user's settings or logins."""

import os
import tempfile
from contextlib import chdir
from fnmatch import fnmatch
from pathlib import Path

import pytest

from nibble.rl.cluster.process import prepare_model_process

# The only variables that a test inherits: how to run programs, how to download, and what the hardware needs.
KEPT_VARIABLES = (
    *("PATH", "TMPDIR", "LANG", "LC_*", "USER", "PYTHONDONTWRITEBYTECODE", "PYTEST_*", "NIBBLE_TEST_*"),
    *("*_PROXY", "SSL_CERT_*", "*_CA_BUNDLE", "PIP_*", "UV_*", "HF_ENDPOINT", "HF_HUB_*_TIMEOUT", "HF_HUB_DISABLE_XET"),
    *("LD_LIBRARY_PATH", "CC", "CXX", "CUDA_*", "NVIDIA_*", "NCCL_*", "TRITON_*_PATH"),
    *("NUMBA_CPU_*", "NUMBA_CACHE_DIR"),
)
KEPT_FOLDERS = (".config/pip", ".config/uv", ".docker/cli-plugins")
# A worker takes a whole file at a time. The long ones go first, so that the workers end together.
LONGEST_FIRST = (
    *("test_sglang_runs", "test_granite", "test_resume", "test_cluster", "test_install", "test_sglang_sync"),
    *("test_ray_ranks", "test_parallel", "test_reward_guard", "test_pretended_gpu", "test_triton", "test_kills"),
)

prepare_model_process(use_gpu=bool(os.environ.get("NIBBLE_TEST_GPU")))  # Set by `make test-gpu`.


def pytest_configure(config):
    """Before any test module is imported, as libraries read their settings on import."""
    scratch = tempfile.TemporaryDirectory(prefix="nibble-home-", ignore_cleanup_errors=True)
    config.add_cleanup(scratch.cleanup)
    home = Path(scratch.name)
    for name in KEPT_FOLDERS:
        (home / name).parent.mkdir(exist_ok=True)
        if os.path.isdir(Path.home() / name):
            (home / name).symlink_to(Path.home() / name)
    for name in list(os.environ):
        if not any(fnmatch(name.upper(), pattern) for pattern in KEPT_VARIABLES):
            del os.environ[name]
    os.environ.update(HOME=str(home), XDG_CACHE_HOME=str(home / ".cache"), GIT_CONFIG_NOSYSTEM="1")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("it needs a CUDA GPU: run `make test-gpu` on a machine that has one")


@pytest.fixture(scope="session", autouse=True)
def _folder_for_shared_fixtures(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("shared")):
        yield


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path_factory):
    with chdir(tempfile.mkdtemp(prefix="cwd-", dir=tmp_path_factory.getbasetemp())):
        yield


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    from tests.support.models.oracle import Oracle

    return Oracle(tmp_path_factory.mktemp("oracle"))
