"""A recipe's paths, as every actor can open them. In a Ray job, each node has its own copy of the working folder."""

import os
from pathlib import Path

from nibble.core.errors import InputError
from nibble.core.tables import located_source
from nibble.core.user.functions import located_function
from nibble.policy.base.source import TESTBEDS
from nibble.rl.cluster.connection import is_ray_job
from nibble.rl.data.task_checks import checks_of
from nibble.rl.recipe.schema import Recipe

_COPIES = "working_dir_files"  # Ray unpacks each job's folder into one of this name.


def check_lasting(run_dir: str) -> None:
    path = Path(run_dir).expanduser()
    if is_ray_job() and (not path.is_absolute() or _COPIES in path.resolve().parts):
        raise InputError(
            f"run_dir is {run_dir}, which would vanish with the job's folder: give an absolute path outside it, "
            "on storage that every node mounts"
        )


def located(recipe: Recipe) -> Recipe:
    """Actors need not start in the driver's working folder."""
    model, sglang, env, evaluation = recipe.model, recipe.rollout.sglang, recipe.env, recipe.eval
    chat, dapo = recipe.chat, recipe.dapo
    if dapo and (teacher := dapo.teacher):
        teacher = teacher.changed(adapter=_absolute(teacher.adapter), base=teacher.base and _base(teacher.base))
        dapo = dapo.changed(teacher=teacher)
    if env:
        env = env.changed(id=located_function(env.id, _for_actors), agent=located_function(env.agent, _for_actors))
    if env and (checks := checks_of(env)):
        env = env.changed(args=checks.located(env.args, _for_actors))
        sets = {name: checks.located(args, _for_actors) for name, args in evaluation.sets.items()}
        evaluation = evaluation.changed(args=checks.located(evaluation.args, _for_actors), sets=sets)
    sglang = sglang.changed(python=_absolute(sglang.python), adapter_dir=_absolute(sglang.adapter_dir))
    return recipe.changed(
        run_dir=_absolute(recipe.run_dir),
        model=model.changed(base=_base(model.base), warm_start=_absolute(model.warm_start)),
        chat=chat.changed(template=chat.template and _for_actors(chat.template)),
        env=env,
        eval=evaluation,
        sft=recipe.sft and recipe.sft.changed(data=located_source(recipe.sft.data, _in_full)),
        dapo=dapo and dapo.changed(loss=located_function(dapo.loss, _for_actors)),
        rollout=recipe.rollout.changed(sglang=sglang),
    )


def _base(name: str) -> str:
    return _in_full(name) if name not in TESTBEDS and os.path.exists(os.path.expanduser(name)) else name


def _absolute(path: str | None) -> str | None:
    return path and _in_full(path)


def _in_full(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _for_actors(name: str) -> str:
    file, here = Path(_in_full(name)), Path.cwd()
    if here.parent.name == _COPIES and file.is_relative_to(here):
        file = file.relative_to(here)  # Each actor starts in its own node's copy.
    return str(file)
