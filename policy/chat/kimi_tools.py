"""Tools as Kimi's tokenizers hand them to the template: with sorted keys, and since K2.5 as TypeScript too."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from nibble.core.turns import Tool

_STEP = "  "
_NUMBER_LIMITS = ("maximum", "minimum")
_LIMITS = {"string": ("maxLength", "minLength", "pattern"), "array": ("maxItems", "minItems")}
_LIMITS |= {"number": _NUMBER_LIMITS, "integer": _NUMBER_LIMITS}
_IN_A_UNION = {name: name for name in ("string", "number", "boolean", "null")}
_IN_A_UNION |= {"integer": "number", "object": "{}", "array": "Array<any>"}
_PYTHON_TYPES: dict[str, Any] = {"string": str, "number": int | float, "integer": int, "boolean": bool}


def kimi_variables(source: str, tools: Sequence[Tool] | None) -> dict[str, Any]:
    """Nothing, unless `source` is one of Kimi's templates."""
    if not (tools and "<|im_system|>tool_declare" in source):
        return {}
    variables = {"tools": json.loads(json.dumps(tools, sort_keys=True))}
    if "tools_ts_str" in source:
        # Kimi too leaves it out for a schema that it cannot write, and the template then shows JSON.
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            functions = "\n".join(_Function().declared(tool["function"]) for tool in variables["tools"])
            variables["tools_ts_str"] = f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"
    return variables


class _Function:
    """Writes one declaration, and collects the named types that come before it."""

    def __init__(self) -> None:
        self._named: dict[str, Any] = {}
        self._is_recursive = False

    def declared(self, function: dict[str, Any]) -> str:
        schema, text = function.get("parameters") or {}, ""
        argument = self._object(schema, "")
        if self._is_recursive:
            fields = [self._field(schema, name, _STEP) for name in schema.get("properties", ())]
            text, argument = f"interface parameters {_braced(fields, '')}\n", "parameters"
        for name, named in list(self._named.items()):
            text += f"{_comment(named.get('description'), '')}interface {name} {self._type(named, '')}\n"
        return f"{text}{_comment(function.get('description'), '')}type {function['name']} = (_: {argument}) => any;"

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return _choices(schema)
        if isinstance(kind := schema["type"], list):
            return " | ".join(_IN_A_UNION[name] for name in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind != "array":
            return "number" if kind == "integer" else kind
        item, inner = schema.get("items") or {}, indent + _STEP
        if notes := _notes(item, inner):
            return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"

    def _reference(self, target: str) -> str:
        if target == "#":
            self._is_recursive = True
            return "parameters"
        if not (target.startswith("#/$defs/") and (name := target.rpartition("/")[2]) in self._named):
            raise ValueError(target)
        return name

    def _object(self, schema: dict[str, Any], indent: str) -> str:
        self._named |= schema.get("$defs") or {}
        names = sorted(schema.get("properties", ()), key=lambda name: name not in schema.get("required", ()))
        fields = [self._field(schema, name, indent + _STEP) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self._type(others, indent + _STEP)
            fields.append(f"{indent}{_STEP}[k: string]: {kind}")
        return _braced(fields, indent)

    def _field(self, parent: dict[str, Any], name: str, indent: str) -> str:
        schema = parent["properties"][name]
        notes = _notes(schema, indent)
        if isinstance(schema, dict) and (default := schema.get("default")) is not None:
            shown = repr(default) if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            notes += f"{indent}// Default: {shown}\n"
        return f"{notes}{indent}{name}{'' if name in parent.get('required', ()) else '?'}: {self._type(schema, indent)}"


def _choices(schema: dict[str, Any]) -> str:
    kind, values = schema.get("type"), schema["enum"]
    if isinstance(kind, list):
        (kind,) = kind if len(kind) == 1 else [name for name in kind if name != "null"]
    if not all(value is None or isinstance(value, _PYTHON_TYPES.get(str(kind), object)) for value in values):
        raise ValueError(values)
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)


def _notes(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict):
        return ""
    keys = () if schema.keys() & {"$ref", "anyOf", "enum"} else _LIMITS.get(str(schema.get("type")), ())
    limits = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), indent) + (f"{indent}// {limits}\n" if limits else "")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _braced(fields: Sequence[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"
