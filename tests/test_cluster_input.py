"""What is refused before any cluster is reached: modules with our packages' names, and wrong paths and addresses."""

import os
import sys

import pytest

import nibble
from rl.cluster import ray_cluster
from rl.recipe import load_recipe, with_absolute_paths
from rl.shadowing import PACKAGES
from tests.commands import BIN, Command


def with_first_on_path(folder):
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("way", ["python -m", "PYTHONPATH"])
def test_the_command_refuses_a_module_that_hides_ours_without_running_it(tmp_path, package, way):
    (tmp_path / f"{package}.py").write_text("raise RuntimeError")
    options = {"program": [sys.executable, "-m", "nibble"], "cwd": tmp_path}
    if way == "PYTHONPATH":  # As under `ray job submit --working-dir`.
        options = {"program": [BIN / "nibble"], "env": with_first_on_path(tmp_path)}
    stderr = Command("train", "mario-tiny", f"run_dir={tmp_path / 'run'}", **options).finish(2).stderr
    assert f"{package}.py would hide nibble's own {package}" in stderr and "Traceback" not in stderr


@pytest.mark.parametrize(("package", "error"), [("trainer", "ImportError"), ("envs", "InputError")])
def test_a_script_beside_such_a_package_is_refused_from_any_folder(tmp_path, package, error):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").touch()
    (tmp_path / "script.py").write_text("import nibble\nfrom rl.cluster import ray_cluster\nray_cluster().__enter__()")
    stderr = Command(tmp_path / "script.py", program=[sys.executable]).finish(1).stderr
    assert f"{error}: {tmp_path / package / '__init__.py'} would hide" in stderr


def env_id_as_sent(name):
    return with_absolute_paths(load_recipe("mario-tiny", [f"env.id={name}"])).env.id


@pytest.mark.parametrize("neighbour", ["envs.py", "envs/__init__.py", "policy/rules.py"])
def test_an_environment_beside_a_module_that_ours_would_hide_is_refused(tmp_path, neighbour):
    (tmp_path / neighbour).parent.mkdir(exist_ok=True)
    (tmp_path / neighbour).touch()
    with pytest.raises(nibble.InputError, match=f"and not {tmp_path / neighbour}: rename"):
        env_id_as_sent(f"{tmp_path}/game.py:Game")


def test_the_environments_own_file_and_a_folder_of_data_may_have_such_names(tmp_path):
    (tmp_path / "envs.py").touch()
    (tmp_path / "policy").mkdir()
    assert env_id_as_sent(f"{tmp_path}/envs.py:Game") == f"{tmp_path}/envs.py:Game"


def test_an_environment_in_the_jobs_folder_is_named_without_the_drivers_copy(tmp_path, monkeypatch):
    (copy := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    monkeypatch.chdir(copy)
    assert env_id_as_sent(f"{copy}/games/game.py:Game") == env_id_as_sent("games/game.py:Game") == "games/game.py:Game"
    assert env_id_as_sent(f"{tmp_path}/game.py:Game") == f"{tmp_path}/game.py:Game"


def test_a_run_dir_that_a_link_leads_into_the_jobs_folder_is_refused(tmp_path, monkeypatch):
    (copy := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    (tmp_path / "link").symlink_to(copy)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(nibble.InputError, match="would vanish"):
        nibble.train("mario-tiny", f"run_dir={tmp_path}/link/run")


@pytest.mark.parametrize(
    ("address", "cause"),
    [("http://127.0.0.1:8265", "a dashboard's address"), ("127.0.0.1", "not host:port"), ("127.0.0.1:x", "Port")],
)
def test_an_address_of_the_wrong_form_is_refused(monkeypatch, address, cause):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(nibble.InputError, match=cause), ray_cluster():
        pass
