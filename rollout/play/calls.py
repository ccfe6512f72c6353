"""Checking a reply's tool calls against the tools' schemas, so that users' code gets only calls that it can take."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from nibble.core.turns import Tool


def mistake_in(calls: Sequence[dict[str, Any]], tools: Sequence[Tool], may_be_parallel: bool = True) -> str:
    """A sentence for the model about the first wrong call. Empty if all are right."""
    if len(calls) > 1 and not may_be_parallel:
        return "Call only one tool at a time."
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    for name, arguments in ((call["function"]["name"], call["function"]["arguments"]) for call in calls):
        if name not in schemas:
            return f"There is no tool named {name!r:.80}. The tools are: {', '.join(schemas)}."
        if wrong := _wrong_with(arguments, schemas[name]):
            return f"The arguments of {name} are wrong: {wrong:.300}."
    return ""


def _wrong_with(arguments: dict[str, Any], schema: dict[str, Any]) -> str:
    from jsonschema.exceptions import UnknownType, best_match
    from referencing.exceptions import Unresolvable

    known = schema.get("properties")
    if isinstance(known, dict) and not schema.get("additionalProperties"):
        if unknown := [name for name in arguments if name not in known]:
            return f"it takes {', '.join(known) or 'none'}, and not {unknown[0]!r}"
        # transformers writes an optional type as `nullable`, which JSON Schema does not know.
        nullable = {name for name, own in known.items() if isinstance(own, dict) and own.get("nullable")}
        schema = schema | {"properties": known | {name: {} for name in nullable if arguments.get(name) is None}}
    try:
        error = (validator := _validator(json.dumps(schema))) and best_match(validator.iter_errors(arguments))
    except (UnknownType, Unresolvable):  # A schema that no validator can read is no fault of the reply.
        return ""
    except OverflowError:  # `multipleOf` makes a float of it.
        return "a number is too large"
    return ": ".join([*map(str, error.absolute_path), error.message]) if error else ""


@functools.lru_cache(maxsize=1024)
def _validator(text: str) -> Any:
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry

    try:
        Draft202012Validator.check_schema(schema := json.loads(text))
    except SchemaError:
        return None
    return Draft202012Validator(schema, registry=Registry())  # With its own registry, it would fetch a `$ref`.
