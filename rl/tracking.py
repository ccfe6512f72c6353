"""Sending the metrics to wandb. metrics.jsonl is the authority."""

import netrc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlparse

from rl.run_folder import Row, RunFolder
from rl.schema import Recipe


@contextmanager
def wandb_logger(recipe: Recipe, folder: RunFolder) -> Iterator[Callable[[Row], None]]:
    mode: Any = recipe.wandb.mode
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE") or ("online" if _is_logged_in() else "offline")
    if mode == "disabled":
        yield lambda row: None
        return
    if mode == "offline":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Or wandb still calls home.
    import wandb

    owns_service = wandb.run is None
    run = wandb.init(
        project=recipe.wandb.project,
        name=folder.path.name,
        id=folder.run_id,
        resume=None if mode == "offline" else "allow",
        reinit="create_new",
        mode=mode,
        dir=folder.path,
        config=recipe.model_dump(mode="json"),
        settings=wandb.Settings(silent=True, console="off"),
    )
    exit_code = 1
    try:
        # wandb drops a `step=` that is lower than the last, as steps repeated after a resume are.
        run.define_metric("*", step_metric="run_step")
        yield lambda row: run.log(row | {"run_step": len(folder.rows)})
        exit_code = 0
    finally:
        run.finish(exit_code)
        if owns_service:
            wandb.teardown()


def _is_logged_in() -> bool:
    """Looks where `wandb login` writes. Asking wandb itself would contact its server."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
