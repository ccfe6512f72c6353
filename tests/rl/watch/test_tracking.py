"""wandb, when it cannot be reached or dies."""

import socket

import psutil

from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch.tracking import wandb_tracker
from tests.rl.store.test_run_folder import recipe_for, take_step
from tests.support.wandb_files import wandb_history


def test_a_server_that_cannot_be_reached_leaves_the_run_offline(tmp_path, monkeypatch):
    recipe = recipe_for(tmp_path, "wandb.mode=online")
    with socket.socket() as closed, (folder := RunFolder(recipe)).opened():
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name, value in {"API_KEY": "a" * 40, "INIT_TIMEOUT": "1", "HTTP_TIMEOUT": "1"}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        with wandb_tracker(recipe, folder) as tracker:
            take_step(folder, "sft", 1, x=7)
            tracker.send()
    (path,) = folder.path.glob("wandb/offline-run-*/*.wandb")
    assert [logged["x"] for logged in wandb_history(path)] == [7]
    assert (folder.path / "wandb" / "delivered").read_text() == "0"  # The server has yet to get them.


def test_wandbs_process_may_die_and_the_next_launch_sends_what_it_lost(tmp_path):
    recipe = recipe_for(tmp_path, "wandb.mode=offline")
    with (folder := RunFolder(recipe)).opened():
        for steps in ([1], [2, 3], [4]):
            with wandb_tracker(recipe, folder) as tracker:
                for step in steps:
                    take_step(folder, "dapo", step, x=step)
                    tracker.send()
                    if step == 2:
                        next(child for child in psutil.Process().children() if "wandb-core" in child.name()).kill()
    sent = [[logged["x"] for logged in wandb_history(path)] for path in sorted(folder.path.glob("wandb/off*/*.wandb"))]
    assert (sent[0], sent[-1]) == ([1], [2, 3, 4])
