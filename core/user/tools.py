"""A Python function as a tool: its schema, from its signature and its docstring."""

import inspect
from collections.abc import Callable
from typing import Any, cast

from nibble.core.errors import InputError
from nibble.core.turns import Tool


def schema_of(function: Callable[..., Any], name: str = "") -> Tool:
    """The one that `apply_chat_template(tools=[function])` shows, if the function is documented enough for that."""
    from transformers.utils import chat_template_utils as hugging_face

    try:
        schema = hugging_face.get_json_schema(function)["function"]
    except (hugging_face.DocstringParsingException, hugging_face.TypeHintParsingException, AttributeError):
        schema = {"name": getattr(function, "__name__", ""), "description": inspect.getdoc(function) or ""}
        schema["parameters"] = _parameters(function)
    return {"type": "function", "function": schema | ({"name": name} if name else {})}


def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    from pydantic import PydanticUserError, TypeAdapter

    try:
        schema = TypeAdapter(cast(Any, function)).json_schema()
    except (PydanticUserError, NameError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"the tool {function!r} has no JSON schema ({cause}): use types that JSON has") from None
    if schema.get("type") != "object":
        raise InputError(f"the tool {function!r} takes arguments by position: give each a name")
    for parameter in schema["properties"].values():
        parameter.pop("title", None)
    return schema
