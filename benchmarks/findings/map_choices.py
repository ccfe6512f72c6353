"""What each choice of `mario-map` is worth: short runs that each change one."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import typer

from nibble.rl.report.stored_run import StoredRun, read_runs

from .corrections import write_corrections
from .figures import markdown, spread
from .runs import in_waves, launch

OTHER_LEVELS = "3-1", "8-1", "8-2", "8-3"
"""Neither trained on, nor among those on which the recipe is judged."""
_ON_OTHERS = f"eval.args.level=[{', '.join(OTHER_LEVELS)}]"
_SHORT = _ON_OTHERS, "env.args.clearance=0", "wandb.mode=disabled", "guard.patience=null"
_WHOLE = "env.args.start_anywhere=false", "env.args.stretch=null"
_CLONE = *_SHORT, *_WHOLE, "sft.teacher_episodes=80", "sft.steps=300", "dapo.steps=0"
_IMPROVE = *_SHORT, "model.warm_start=clone-${seed}/adapter", "sft.steps=0", "dapo.steps=25", "dapo.entropy=0"
_FEWER = "dapo.groups=8"  # Long episodes then play about as many turns as the stretches do.
CHOICES = {
    "clone": _CLONE,
    "whole-search": (
        *_CLONE,
        *(f"env.args.{one}" for one in ("lookahead=null", "pace=run", "slips=0", "search_noise=0.1")),
    ),
    "run": (*_CLONE, "env.args.pace=run"),
    "clearance": (*_CLONE, "env.args.clearance=28"),
    "no-slips": (*_CLONE, "env.args.slips=0"),
    "corrections": (*_CLONE, "sft.data=corrections-${seed}.jsonl"),
    "three-gauges": (*_CLONE, "env.args.gauges=[x, speed, motion]"),
    "screen": (*_CLONE, "env.args.columns=13", "env.args.rows=null"),
    "one-press": (*_CLONE, "env.args.presses=1"),
    "four-presses": (*_CLONE, "env.args.presses=4", "rollout.max_tokens=6"),
    "history": (*_CLONE, "rollout.history=1"),
    "stretches": _IMPROVE,
    "entropy": (*_IMPROVE, "dapo.entropy=0.02"),
    "anywhere": (*_IMPROVE, _FEWER, "env.args.stretch=null"),
    "whole-levels": (*_IMPROVE, _FEWER, *_WHOLE),
    "turn-credit": (*_IMPROVE, _FEWER, *_WHOLE, "dapo.discount=0.9"),
}
"""The overrides of each."""
_COLUMNS = {
    "pixels": ("eval/trained/distance", ",.0f"),
    "flags": ("eval/trained/is_success", ".0%"),
    "pixels on other levels": ("eval/distance", ",.0f"),
}


def train(folder: Path, name: str, seed: int) -> None:
    if name == "corrections" and not (data := folder / f"corrections-{seed}.jsonl").exists():
        write_corrections(read_runs([folder / f"clone-{seed}"])[0], data)
    launch(folder, name, seed, "mario-map", CHOICES[name])


def table(runs_by_choice: Mapping[str, Sequence[StoredRun]]) -> str:
    lines = []
    for name, runs in runs_by_choice.items():
        cells = [spread([run.rows[-1][metric] for run in runs], form) for metric, form in _COLUMNS.values()]
        lines.append([f"`{name}`", str(len(runs)), *cells])
    return markdown(["run", "seeds", *_COLUMNS], lines)


def main(runs: Path = Path("runs/findings"), seeds: int = 3) -> None:
    runs.mkdir(parents=True, exist_ok=True)
    first, *later = CHOICES
    in_waves(train, runs, [[first], later], range(seeds))  # Some begin with the adapter of the first.
    print(table({name: read_runs([runs / f"{name}-{seed}" for seed in range(seeds)]) for name in CHOICES}))


if __name__ == "__main__":
    typer.run(main)
