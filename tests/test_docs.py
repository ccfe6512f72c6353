"""The docs' examples and links. `test_install.py` follows the page on environments from start to end."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer.main
import yaml

from rl.cli import app
from rl.recipe import load_recipe, shipped_recipes
from rl.sft_data import read_sft_data
from tests.builders import tiny_glm

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def test_the_page_of_keys_is_what_the_schema_gives():
    page = runpy.run_path(str(DOCS / "make_recipes.py"))["page"]()
    assert (DOCS / "recipes.md").read_text() == page, "run docs/make_recipes.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_recipe_and_command_is_accepted(page, tmp_path):
    for text in blocks(page, "yaml"):
        (path := tmp_path / "recipe.yaml").write_text(text)
        missing = {"run_dir": "run_dir=x", "model": "model.base=tiny-glm"}
        load_recipe(str(path), [value for key, value in missing.items() if key not in yaml.safe_load(text)])
    for line in re.findall(r"\bnibble (\w.*)", "".join(blocks(page, "sh")).replace("\\\n", "")):
        name, *arguments = shlex.split(line, comments=True)
        given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
        if given.get("recipe") in shipped_recipes():
            load_recipe(given["recipe"], given["overrides"] or ())


def test_the_sft_rows_are_read(tmp_path):
    (path := tmp_path / "data.jsonl").write_text(blocks(DOCS / "chat.md", "json")[0])
    messages, completion, ids = read_sft_data(path, tiny_glm(), 100).training
    assert messages == completion and ids.targets == (2,)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
