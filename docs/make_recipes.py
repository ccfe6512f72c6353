"""Writes recipes.md from the recipe's schema. Run it after a change to any key."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from policy.settings import Section
from rl.recipe import shipped_recipes
from rl.recipe_keys import sections_in
from rl.schema import Recipe

PAGE = Path(__file__).with_name("recipes.md")
_INTRODUCTION = """\
# Recipes

<!-- docs/make_recipes.py writes this page from the schema. -->

A recipe is a YAML file, read as [input](input.md) describes. A stage runs when its section is present and its `steps` is above 0. Relative paths start
from the working folder. No module of yours may be named `envs`, `policy`, `rl`, `rollout` or `trainer`: see [refusals](clusters.md#refusals).
"""  # noqa: E501
_PAGES = {
    "model": "[bases and adapters](bases-and-adapters.md)",
    "env": "[your own environment](your-environment.md), [Mario](mario.md), [prompts](prompts.md)",
    "chat": "[chat models](chat.md)",
    "sft": "[SFT data](chat.md#sft-data)",
    "trainer": "[scaling up](scaling.md)",
    "rollout": "[episodes](episodes.md), [SGLang](sglang.md)",
    "plan": "[planning](planning.md)",
    "checkpoint": "[which checkpoints are kept](long-runs.md#which-checkpoints-are-kept)",
    "guard": "[the collapse guard](long-runs.md#the-collapse-guard)",
    "wandb": "[reading a run's health](health.md#wandb)",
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
