"""What can be known about the recipe's engine before anything is launched."""

import os

from rl.memory.machine import machine_for
from rl.schema import Recipe
from rollout.sglang.servable import check_servable
from rollout.sglang.server import find_python


def check_engine(recipe: Recipe) -> None:
    if recipe.rollout.engine != "sglang":
        return
    check_servable(recipe.model, recipe.rollout, machine_for(recipe.plan.gpu, recipe.model.device).on_gpu)
    if recipe.rollout.launches_servers and not os.environ.get("RAY_ADDRESS"):  # On a cluster, each actor looks.
        find_python(recipe.rollout.sglang.python)
