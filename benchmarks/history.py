"""Episodes that show their whole history: how playing grows with the turns, and a DAPO step against an older nibble.

That one's embedded engine had no cache between turns, and its trainer always recomputed. It is read from git.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from nibble.policy.lora.warm_start import resolve_model
from nibble.policy.settings import ModelSettings
from nibble.rl.cluster.process import prepare_model_process
from nibble.rollout.fleet.worker import RolloutWorker
from nibble.rollout.play.groups import group_seeds
from nibble.rollout.settings import EnvSettings, RolloutSettings

from support import lottery, small_glm
from support.contest import OURS, THREADS, Scores, announce, require_close, take_turns

OLDER, ROOT = "725d2c2", Path(__file__).parents[1]
OBSERVED, SAMPLED, GROUPS, GROUP_SIZE, STEPS = 24, 4, 2, 8, 4


def env_of(turns: int) -> dict[str, object]:
    args = {"words": OBSERVED, "vocabulary": small_glm.WORDS, "turns": turns}
    return {"id": f"{lottery.__file__}:Lottery", "args": args}


def compare_playing(scores: Scores, base: Path, turns: int) -> None:
    model, settings = resolve_model(ModelSettings(base=str(base))), RolloutSettings(history="all", max_tokens=SAMPLED)
    envs = {OURS: env_of(4 * turns), f"{turns} turns": env_of(turns)}
    workers = {
        name: RolloutWorker(model, EnvSettings.model_validate(env), settings, 8192) for name, env in envs.items()
    }
    seeds = group_seeds(GROUP_SIZE, "history")
    seconds = take_turns({name: partial(worker.play, seeds, None) for name, worker in workers.items()}, 3)
    scores.costs(f"playing {4 * turns} turns", seconds, f"{turns} turns", 5)
    for worker in workers.values():
        worker.close()


def step_seconds(source: Path, base: Path, folder: Path) -> list[float]:
    """Without the first step, which warms up, and the last, which saves."""
    folder.mkdir()
    recipe = dict(
        run_dir=str(folder / "run"),
        model={"base": str(base)},
        env=env_of(30),
        dapo={"steps": STEPS + 1, "groups": GROUPS, "group_size": GROUP_SIZE},
        rollout={"history": "all", "max_tokens": SAMPLED},
        eval={"episodes": 0},
        wandb={"mode": "disabled"},
    )
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    variables = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run([sys.executable, "-m", "nibble", "train", "recipe.yaml"], cwd=folder, env=variables, check=True)
    rows = small_glm.metrics_of(folder)[1:-1]
    require_close("the groups trained on", max(abs(row["rollout/kept_groups"] - GROUPS) for row in rows), 0)
    print("  " + ", ".join(f"{key} {value:.2f} s" for key, value in rows[-1].items() if key.endswith("_time")))
    return [row["perf/step_time"] for row in rows]


def compare_steps(scores: Scores, base: Path, scratch: Path) -> None:
    (older := scratch / "source").mkdir()
    subprocess.run(
        ["tar", "-xC", older], input=subprocess.check_output(["git", "archive", OLDER], cwd=ROOT), check=True
    )
    seconds = {name: step_seconds(source, base, scratch / name) for name, source in ((OURS, ROOT), (OLDER, older))}
    scores.faster(f"a DAPO step of {GROUPS * GROUP_SIZE} episodes of 30 turns", seconds, OLDER, 5)


def main() -> None:
    prepare_model_process()
    torch.set_num_threads(THREADS)
    announce(f"Turns of {OBSERVED} observed tokens and {SAMPLED} sampled, on a GLM of 11M parameters")
    scores = Scores()
    with tempfile.TemporaryDirectory() as scratch:
        base = small_glm.write_base(Path(scratch))
        for turns in (15, 60):
            compare_playing(scores, base, turns)
        compare_steps(scores, base, Path(scratch))
    scores.finish()


if __name__ == "__main__":
    main()
