"""The `nibble` command. Results go to stdout, and everything else to stderr."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from nibble.core.errors import CheckFailed, Collapsed, InputError
from nibble.core.progress import show_logs
from nibble.policy.base import prepare
from nibble.rl.commands import api, export
from nibble.rl.commands.check import run_checks
from nibble.rl.commands.demonstrations import write_demonstrations
from nibble.rl.commands.evaluate import evaluate, with_episodes
from nibble.rl.commands.score import score
from nibble.rl.plan.planner import make_plan
from nibble.rl.recipe.job import training_job
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.recipe.masking import HidingStream, secrets_hidden
from nibble.rl.recipe.paths import located
from nibble.rl.watch.display import print_evaluation
from nibble.rollout.settings import MOST_EPISODES

app = typer.Typer(
    help="Post-train a mixture-of-experts model: a frozen 4-bit base, a LoRA adapter, SFT and then DAPO.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe, as mario-tiny.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as dapo.lr=1e-4.")]
Destination = Annotated[Path, typer.Argument(metavar="DST", help="A new folder. It appears only once it is whole.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Chosen = Annotated[
    str | None,
    typer.Option(help="last (the default), best, base, a checkpoint's name or folder, or an adapter's folder."),
]
_GOES_ON = "interrupted: the same command goes on from here"


@app.command()
def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Run SFT, then DAPO. If run_dir holds a checkpoint, go on from it."""
    with _exit_status(interrupted="interrupted: the same command goes on from the last checkpoint"):
        api.train(recipe, *overrides or ())


@app.command("eval")
def evaluate_checkpoint(
    recipe: RecipeName,
    overrides: Overrides = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, max=MOST_EPISODES, help="How many tasks, instead of eval.episodes.")
    ] = None,
    as_json: AsJson = False,
    video: Annotated[Path | None, typer.Option(help="Write the best episode to this GIF file.")] = None,
    checkpoint: Chosen = None,
) -> None:
    """Play with one of the run's checkpoints, or with the base alone."""
    with _exit_status():
        typed = load_recipe(recipe, with_episodes(overrides or (), episodes))
        metrics = evaluate(typed, checkpoint, video)
    if as_json:
        print(json.dumps(metrics))
    else:
        print_evaluation(metrics, typed.env_id)


@app.command()
def serve(
    recipe: RecipeName,
    overrides: Overrides = None,
    checkpoint: Chosen = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. 0 is any that is free.")] = 8000,
) -> None:
    """Put a checkpoint behind OpenAI's chat completions, and print the address and the key."""
    from nibble.rl.commands.serve import serve

    with _exit_status(), suppress(KeyboardInterrupt):
        serve(load_recipe(recipe, overrides or ()), checkpoint, port)


@app.command()
def chat(recipe: RecipeName, overrides: Overrides = None, checkpoint: Chosen = None) -> None:
    """Talk with a checkpoint in the terminal."""
    from nibble.rl.commands.serve import chat

    with _exit_status(), suppress(KeyboardInterrupt):
        chat(load_recipe(recipe, overrides or ()), checkpoint)


@app.command()
def plan(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show the memory that each GPU needs, and whether the run fits, from config.json alone."""
    with _exit_status():
        made = make_plan(training_job(load_recipe(recipe, overrides or ())))
    print(json.dumps(made.as_json()) if as_json else made.table())


@app.command("score")
def score_tokens(
    recipe: RecipeName,
    tokens: Annotated[Path, typer.Option(help="A JSONL file with input_ids on each line.")],
    side: Annotated[Literal["trainer", "engine"], typer.Option("--with", help="Whose model to use.")],
    overrides: Overrides = None,
) -> None:
    """Print the log-probability of every token after the first, under model.base and model.warm_start."""
    with _exit_status():
        for logprobs in score(load_recipe(recipe, overrides or ()), tokens, side):
            print(json.dumps({"logprobs": logprobs}))


@app.command()
def check(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Try on the base's first layers what could fail after the long load."""
    with _exit_status():
        for line in run_checks(training_job(load_recipe(recipe, overrides or ()))):
            print(f"ok  {line}", flush=True)


@app.command()
def demos(
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(help="A new JSONL file, for sft.data.")],
    overrides: Overrides = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, max=MOST_EPISODES, help="How many, instead of sft.teacher_episodes.")
    ] = None,
) -> None:
    """Record the environment's teacher as SFT data."""
    with _exit_status():
        write_demonstrations(located(load_recipe(recipe, overrides or ())), out.expanduser(), episodes)
    print(out)


@app.command()
def report(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
    steps: Annotated[
        str | None, typer.Option(help="Browse only the episodes of these DAPO steps, such as 400 or 400-420.")
    ] = None,
) -> None:
    """Make one offline page of curves, replays and episodes, for one run or several."""
    from nibble.rl.report.browser.choice import read_steps
    from nibble.rl.report.page import write_report

    with _exit_status():
        write_report(run_dirs, out, None if steps is None else read_steps(steps))
    print(out)


@app.command()
def quantize(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A folder or a hub id, in bf16, fp16, fp32 or FP8.")],
    destination: Destination,
    form: Annotated[Literal["nvfp4", "nf4"], typer.Option("--format", help="SGLang serves only nvfp4.")] = "nvfp4",
    device: Annotated[
        str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU, if there is one.")
    ] = None,
) -> None:
    """Write a base in 4 bits: the routed experts, or the layers of a dense model."""
    with _exit_status(interrupted=_GOES_ON):
        prepare.quantize(source, destination, form, device)
    print(destination)


@app.command("export")
def export_adapter(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run, or one of its checkpoints.")],
    destination: Destination,
    layout: Annotated[export.Layout, typer.Option("--as", help="An adapter for PEFT or SGLang, or a whole model.")],
    base: Annotated[str | None, typer.Option(help="Where the run's base is now, if it has moved.")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="last (the default), best, or a checkpoint's name or folder.")
    ] = None,
) -> None:
    """Write a checkpoint's adapter for other tools."""
    with _exit_status(interrupted=_GOES_ON):
        export.export(run_dir, destination, layout, base, checkpoint)
    print(destination)


@contextmanager
def _exit_status(interrupted: str = "interrupted") -> Iterator[None]:
    show_logs()
    try:
        with secrets_hidden():
            yield
    except (InputError, CheckFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 3 if isinstance(error, Collapsed) else 1) from None
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        raise typer.Exit(1) from None


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
    # What a user's library writes to the descriptor must not join the results.
    sys.stdout = open(os.dup(1), "w", 1, sys.stdout.encoding, sys.stdout.errors)  # noqa: SIM115
    os.dup2(2, 1)
    sys.stderr = HidingStream(sys.stderr)  # For a traceback.
    app(prog_name="nibble")
