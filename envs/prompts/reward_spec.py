"""The recipe's `reward`: one function, or a list of weighted ones."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nibble.core.errors import InputError
from nibble.core.scalars import is_usable
from nibble.core.user.functions import located_function

BUILT_IN = ("math", "exact")
_KEYS = ("function", "weight", "name", "args")


@dataclass(frozen=True)
class Term:
    """One function of the weighted sum."""

    function: str
    weight: float
    name: str
    args: dict[str, Any]


def read_terms(spec: Any) -> tuple[Term, ...]:
    if spec is None:  # For distillation.
        return ()
    if not (terms := [_term(entry) for entry in (spec if isinstance(spec, list | tuple) else [spec])]):
        raise InputError("the reward is an empty list: name at least one function")
    counts = Counter(term.name for term in terms)
    terms = [replace(term, name=_with_module(term)) if counts[term.name] > 1 else term for term in terms]
    ((name, count),) = Counter(term.name for term in terms).most_common(1)
    if count > 1:
        raise InputError(f"two reward functions are named {name}, and each has its own curve: give one another name")
    if not any(term.weight for term in terms):
        raise InputError("every reward function has a weight of 0, so nothing could be learnt: raise one")
    return tuple(terms)


def located(spec: Any, locate: Callable[[str], str]) -> Any:
    """With each file passed through `locate`. What is malformed is left for `read_terms` to judge."""
    if isinstance(spec, list | tuple):
        return [located(entry, locate) for entry in spec]
    if isinstance(spec, Mapping) and "function" in spec:
        return {**spec, "function": located_function(spec["function"], locate)}
    return located_function(spec, locate)


def _term(entry: Any) -> Term:
    keys = entry if isinstance(entry, Mapping) else {"function": entry}
    if unknown := [key for key in keys if key not in _KEYS]:
        raise InputError(f"a reward has the key {unknown[0]!r}: give only {', '.join(_KEYS)}")
    function, weight, args = keys.get("function"), keys.get("weight", 1), keys.get("args", {})
    if not (isinstance(function, str) and (function in BUILT_IN or ":" in function)):
        raise InputError(f"the reward is {function!r}: write path/to/file.py:function, module:function, math or exact")
    if not (type(weight) in (int, float) and is_usable(weight)):
        raise InputError(f"the weight of the reward {function} is {weight!r}: write a finite number")
    if not (isinstance(args, Mapping) and all(isinstance(key, str) for key in args)):
        raise InputError(f"the args of the reward {function} are {args!r}: write them as {{name: value}}")
    if args and function in BUILT_IN:
        raise InputError(f"the reward {function} takes no args: remove them")
    name = keys.get("name", function.rpartition(":")[2])
    if "name" in keys and not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
        raise InputError(f"the name of the reward {function} is {name!r}: use letters, digits, '_', '.' and '-'")
    return Term(function, float(weight), name, dict(args))


def _with_module(term: Term) -> str:
    module = re.split(r"[/.]", term.function.rpartition(":")[0].removesuffix(".py"))[-1]
    return f"{module}.{term.name}".lstrip(".")
