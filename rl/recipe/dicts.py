"""From a recipe that is a Python dict to the plain values that a YAML file would give."""

import datetime
import inspect
import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from nibble.core.errors import InputError
from nibble.rl.recipe.errors import dotted
from nibble.rl.recipe.keys import Key


def read_dict(value: Any, key: Key = ()) -> Any:
    """A copy, in which a function or a class has become its name."""
    if value is None or isinstance(value, bool | bytes):
        return value
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fsdecode(value))  # OmegaConf refuses a subclass of str.
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {name: read_dict(item, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, Sequence):
        return [read_dict(item, (*key, str(n))) for n, item in enumerate(value)]
    if callable(value):
        return _name_of(value, dotted(key))
    raise InputError(
        f"{dotted(key)} is a {type(value).__name__}, and a recipe is stored as YAML: give text, a number, a path, "
        "a list, a dict or a function. Save a data set to a file, and give its path"
    )


def _name_of(function: Any, key: str) -> str:
    """Workers are other processes, which find it by this name, as does a resume."""
    name, module = getattr(function, "__name__", ""), sys.modules.get(getattr(function, "__module__", ""))
    if module is None or not (name in vars(module) and vars(module)[name] is function):
        raise InputError(
            f"{key} has no name by which a worker process could import it: define it with def, at the top level of a "
            ".py file. A lambda, a partial, a method and a nested function have none"
        )
    file, spec = getattr(module, "__file__", None) or "", getattr(module, "__spec__", None)
    has_file = file.endswith(".py") and os.path.isfile(file)
    if module.__name__ == "__main__":
        if not has_file:
            raise InputError(
                f"{key} is {name}, which a notebook or a prompt defined, so no worker process can import it: "
                "move it to a .py file, and import it from there"
            )
        if inspect.getsource(function)[0].isspace():
            raise InputError(
                f"{key} is {name}, which {file} defines inside a block, so a worker process that imports the file "
                'may not get it: define it at the top level, outside `if __name__ == "__main__":`'
            )
    elif any(frame.function == "<module>" and frame.frame.f_globals is vars(module) for frame in inspect.stack(0)):
        raise InputError(
            f"{key} is {name}, and importing {file} to find it starts the run again: "
            'put the call of nibble under `if __name__ == "__main__":`'
        )
    # A package's module may import its relatives. Any other may be on no path but this process's.
    is_by_module = not has_file or (spec and spec.parent and not inspect.isclass(function))
    return f"{spec.name if spec and is_by_module else os.path.abspath(file)}:{name}"
