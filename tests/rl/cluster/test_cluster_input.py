"""What is refused before any cluster is reached: wrong paths and addresses."""

import pytest

import nibble
from nibble.rl.cluster.connection import ray_cluster
from nibble.rl.recipe.job import training_job
from nibble.rl.recipe.loading import load_recipe


def env_id_as_sent(name):
    return training_job(load_recipe("mario-tiny", [f"env.id={name}"])).recipe.env.id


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
