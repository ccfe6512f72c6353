"""Writes keys.md from the recipe's schema. Run it after a change to any key."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from nibble.core.section import Section
from nibble.rl.recipe.keys import sections_in
from nibble.rl.recipe.loading import shipped_recipes
from nibble.rl.recipe.schema import Recipe

PAGE = Path(__file__).with_name("keys.md")
_INTRODUCTION = """\
# Keys

<!-- docs/make_keys.py writes this page from the schema. -->

Look up a shipped recipe or a key here. [Configuration](configuration.md) says how to write recipes and overrides.
"""
_PAGES = {
    "model": "[models and formats](models.md)",
    "env": "[tasks and data](tasks-and-data.md), and [Mario](mario.md)",
    "chat": "[chat templates and thinking](tasks-and-data.md#chat-templates-and-thinking)",
    "sft": "[SFT data](tasks-and-data.md#sft-data)",
    "dapo": "[algorithms](algorithms.md#dapo)",
    "trainer": "[layouts](scaling.md#layouts)",
    "rollout": "[how episodes end](tasks-and-data.md#how-episodes-end), and [SGLang](scaling.md#sglang)",
    "plan": "[planning memory](scaling.md#planning-memory)",
    "eval": "[evaluating](operating.md#evaluating)",
    "checkpoint": "[checkpoints](operating.md#checkpoints)",
    "guard": "[the collapse guard](operating.md#the-collapse-guard)",
    "wandb": "[wandb](operating.md#wandb)",
}


def page() -> str:
    lines = [_INTRODUCTION, "| shipped recipe | what it is |", "| --- | --- |"]
    for name, path in shipped_recipes().items():
        lines.append(f"| `{name}` | {path.read_text().splitlines()[0].removeprefix('# ')} |")
    own = {name: field for name, field in Recipe.model_fields.items() if not sections_in(field.annotation)}
    lines += ["", *_table(own, "")]
    for name, field in Recipe.model_fields.items():
        for section in sections_in(field.annotation):
            see = [f"See {_PAGES[name]}.", ""] if name in _PAGES else []
            lines += ["", f"## {name}", "", *see, *_table(section.model_fields, f"{name}.")]
    return "\n".join(lines) + "\n"


def _table(fields: dict[str, FieldInfo], prefix: str) -> list[str]:
    return ["| key | default | meaning |", "| --- | --- | --- |", *_rows(fields, prefix)]


def _rows(fields: dict[str, FieldInfo], prefix: str) -> Iterator[str]:
    for name, field in fields.items():
        sections: list[type[Section]] = sections_in(field.annotation)
        if not sections or field.default is None:
            if not (meaning := field.description or (sections and sections[0].__doc__)):
                raise SystemExit(f"{prefix}{name} has no docstring: write one under its declaration")
            choices = getattr(field.annotation, "__args__", ())
            if choices and all(isinstance(choice, str) for choice in choices):
                meaning = f"One of {', '.join(f'`{choice}`' for choice in choices)}. {meaning}"
            default = "required" if field.is_required() else _written(field.get_default(call_default_factory=True))
            yield f"| `{prefix}{name}` | {default} | {' '.join(meaning.split())} |"
        for section in sections:
            yield from _rows(section.model_fields, f"{prefix}{name}.")


def _written(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else json.dumps(value).replace('"', "")


if __name__ == "__main__":
    PAGE.write_text(page())
