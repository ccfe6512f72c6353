"""Finding what an installed environment brings beside its class: its checks, and its part of the report."""

import re
from importlib.metadata import EntryPoint, entry_points

# Not in pyproject.toml, as a Ray job may run nibble from a folder, without installing it.
_BUILT_IN = [
    EntryPoint("nibble/Mario", "nibble.envs.mario.report:REPORT", "nibble.reports"),
    EntryPoint("nibble/Prompts", "nibble.envs.prompts.checks", "nibble.checks"),
]


def entry_point_of(env_id: str, group: str) -> EntryPoint | None:
    """Its name is the environment's id, without a module before it or a version."""
    source, _, name = env_id.rpartition(":")
    wanted = None if source.endswith(".py") else (re.sub(r"-v\d+$", "", name), group)
    return next((one for one in [*_BUILT_IN, *entry_points(group=group)] if (one.name, one.group) == wanted), None)
