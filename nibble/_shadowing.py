"""Imported before our other packages: once a user's module has hidden one, their own checks cannot load."""

import importlib.util
import sys
import warnings
from pathlib import Path

# The word before the arguments is the script's path, or the module that follows `python -m`.
_IS_COMMAND = any(Path(word).name == "nibble" for word in sys.orig_argv[-len(sys.argv) :][:1])

for _package in ("policy", "rl", "rollout", "trainer", "envs"):
    _found = getattr(importlib.util.find_spec(_package), "origin", None)
    if _found and Path(_found).resolve() != (Path(__file__).parents[1] / _package / "__init__.py").resolve():
        _message = (
            f"{_found} would hide nibble's own {_package}: rename it, or keep it out of the working folder, "
            "the script's folder and PYTHONPATH"
        )
        if _IS_COMMAND:
            print(f"error: {_message}", file=sys.stderr)
            raise SystemExit(2)
        if _package != "envs":
            raise ImportError(_message)
        warnings.warn(_message, stacklevel=1)  # `nibble.load` needs no environment, and `nibble.train` refuses.
