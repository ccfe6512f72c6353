"""The `nibble` command. Results go to stdout, and everything else to stderr."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from policy import prepare
from policy.errors import CheckFailed, Collapsed, InputError
from policy.progress import show_logs
from rl import api, export
from rl.display import print_table

app = typer.Typer(
    help="Post-train a mixture-of-experts model: a frozen 4-bit base, a LoRA adapter, SFT and then DAPO.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe, as mario-tiny.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as dapo.lr=1e-4.")]
Destination = Annotated[Path, typer.Argument(metavar="DST", help="A new folder. It appears only once it is whole.")]
_GOES_ON = "interrupted: the same command goes on from here"


@app.command()
def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Run SFT, then DAPO. If run_dir holds a checkpoint, go on from it."""
    with _exit_status(interrupted="interrupted: the same command goes on from the last checkpoint"):
        api.train(recipe, *overrides or ())


@app.command("eval")
def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="How many to play, instead of eval.episodes.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    video: Annotated[Path | None, typer.Option(help="Write the best episode to this GIF file.")] = None,
) -> None:
    """Play with the run's newest adapter."""
    with _exit_status():
        metrics = api.evaluate(recipe, overrides or (), episodes, video)
    if as_json:
        print(json.dumps(metrics))
    else:
        print_table({"mean": {name.removeprefix("eval/"): value for name, value in metrics.items()}})


@app.command()
def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the memory that each GPU needs, and whether the run fits, from config.json alone."""
    with _exit_status():
        made = api.plan(recipe, overrides or ())
    print(json.dumps(made.as_json()) if as_json else made.table())


@app.command()
def score(
    recipe: RecipeName,
    tokens: Annotated[Path, typer.Option(help="A JSONL file with input_ids on each line.")],
    side: Annotated[Literal["trainer", "engine"], typer.Option("--with", help="Whose model to use.")],
    overrides: Overrides = None,
) -> None:
    """Print the log-probability of every token after the first, under model.base and model.warm_start."""
    with _exit_status():
        for logprobs in api.score(recipe, overrides or (), tokens, side):
            print(json.dumps({"logprobs": logprobs}))


@app.command()
def check(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Try on the base's first layers what could fail after the long load."""
    with _exit_status():
        for line in api.check(recipe, overrides or ()):
            print(f"ok  {line}", flush=True)


@app.command()
def demos(
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(help="A new JSONL file, for sft.data.")],
    overrides: Overrides = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="How many, instead of sft.teacher_episodes.")] = None,
) -> None:
    """Record the environment's teacher as SFT data."""
    with _exit_status():
        api.demos(recipe, overrides or (), out.expanduser(), episodes)
    print(out)


@app.command()
def report(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Make one offline page of curves and replays, for one run or several."""
    from rl.report.page import write_report

    with _exit_status():
        write_report(run_dirs, out)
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
    """Write a base whose routed experts are in 4 bits."""
    with _exit_status(interrupted=_GOES_ON):
        prepare.quantize(source, destination, form, device)
    print(destination)


@app.command("export")
def export_adapter(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR")],
    destination: Destination,
    layout: Annotated[export.Layout, typer.Option("--as", help="An adapter for PEFT or SGLang, or a whole model.")],
    base: Annotated[str | None, typer.Option(help="Where the run's base is now, if it has moved.")] = None,
) -> None:
    """Write the run's newest adapter for other tools."""
    with _exit_status(interrupted=_GOES_ON):
        export.export(run_dir, destination, layout, base)
    print(destination)


@contextmanager
def _exit_status(interrupted: str = "interrupted") -> Iterator[None]:
    show_logs()
    try:
        yield
    except (InputError, CheckFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 3 if isinstance(error, Collapsed) else 1) from None
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        raise typer.Exit(1) from None


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
    app(prog_name="nibble")
