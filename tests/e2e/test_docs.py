"""The manual's examples, names and links. `test_install.py` trains its corridor example from start to end."""

import math
import re
import runpy
import shlex

import gymnasium
import pytest
import torch
import typer.main
import yaml

from nibble.rl.commands.cli import app
from nibble.rl.data.sft_data import read_sft_data
from nibble.rl.recipe.loading import load_recipe, shipped_recipes
from nibble.trainer.objectives import Tokens
from nibble.trainer.user_loss import UserLoss
from tests.support.builders import tiny_glm
from tests.support.paths import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


def blocks(page, language, section=None):
    """With `section`, only the blocks under that second-level heading."""
    text = page.read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def recipes_in(page):
    return blocks(page, "yaml")


def commands_in(page):
    return re.findall(r"(?:^|-- )nibble (\w.*)", "".join(blocks(page, "sh")).replace("\\\n", ""), re.M)


def links_in(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


def for_each_page_with(find, pages=PAGES):
    """A page with nothing to check gets no case."""
    cases = [pytest.param(page, found, id=page.name) for page in pages if (found := find(page))]
    assert cases, f"{find.__name__} finds nothing in any page"
    return pytest.mark.parametrize(("page", "found"), cases)


def test_the_page_of_keys_is_what_the_schema_gives():
    page = runpy.run_path(str(DOCS / "make_keys.py"))["page"]()
    assert (DOCS / "keys.md").read_text() == page, "run docs/make_keys.py"


@for_each_page_with(recipes_in)
def test_every_recipe_is_accepted(page, found, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "the key in the example of a secret")
    needed = {"run_dir": "run_dir=x", "model": "model.base=tiny-glm", "env": "env.id=nibble/Mario-v0"}
    for text in found:
        (path := tmp_path / "recipe.yaml").write_text(text)
        load_recipe(str(path), [value for key, value in needed.items() if key not in yaml.safe_load(text)])


@for_each_page_with(commands_in)
def test_every_command_is_accepted(page, found):
    for line in found:
        name, *arguments = shlex.split(line, comments=True)
        given = COMMANDS[name].make_context(name, arguments).params
        if "recipe" in given and not given["recipe"].endswith(".yaml"):
            assert given["recipe"] in shipped_recipes()
            load_recipe(given["recipe"], given["overrides"] or ())


@for_each_page_with(links_in, [*PAGES, ROOT / "CHANGELOG.md"])
def test_every_link_leads_somewhere(page, found):
    for name, anchor in found:
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def test_the_readme_links_to_every_page():
    assert {ROOT / name for name, _ in links_in(ROOT / "README.md")} >= set(DOCS.glob("*.md"))


def test_every_command_and_option_is_listed():
    rows = dict(re.findall(r"^\| `nibble (\w+)(.*?)`", (DOCS / "configuration.md").read_text(), re.M))
    listed = {name: set(re.findall(r"--[\w-]+", usage)) for name, usage in rows.items()}
    assert listed == {
        name: {option for parameter in command.params for option in parameter.opts if option.startswith("--")}
        for name, command in COMMANDS.items()
    }


def test_every_key_that_a_page_names_exists():
    keys = re.findall(r"^\| `([\w.]+)` \|", (DOCS / "keys.md").read_text(), re.M)
    known = {".".join(key.split(".")[:length]) for key in keys for length in (1, 2, 3)}
    text = "".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"`(\w+(?:\.[a-z]\w*)+)(?<!\.json)(?<!\.py)[`=]", text))
    named = {name for name in named if name.partition(".")[0] in known}
    free = "env.args.", "eval.args."  # These are the environment's own.
    assert named and {name for name in named if not name.startswith(free)} <= known


def test_the_quickstarts_task_rewards_the_right_answer(tmp_path, monkeypatch):
    (rows,), (code,), (recipe,) = (blocks(DOCS / "quickstart.md", kind) for kind in ("json", "python", "yaml"))
    (tmp_path / "train.jsonl").write_text(rows)
    (tmp_path / "score.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    settings = yaml.safe_load(recipe)["env"]
    env = gymnasium.make(settings["id"], **settings["args"]).unwrapped
    assert env.reset(seed=0)[0] == "47 + 38"
    assert [env.step(reply)[1] for reply in ("85", "86")] == [1, 0]


def test_the_sft_rows_are_read(tmp_path):
    rows, _with_tools = blocks(DOCS / "tasks-and-data.md", "json", "SFT data")
    (path := tmp_path / "data.jsonl").write_text(rows)
    messages, completion, sharegpt, _alpaca, ids = read_sft_data(path, tiny_glm(), 100).training
    assert messages == completion == sharegpt and ids.targets == (2,)


def test_the_example_of_a_loss_is_gspos_unclipped_objective(tmp_path):
    (code,) = blocks(DOCS / "algorithms.md", "python", "A loss of your own")
    (tmp_path / "loss.py").write_text(code)
    (loss := UserLoss(f"{tmp_path}/loss.py:loss")).check()
    logprobs, others = torch.tensor([-1.0, -2.0, -3.0], requires_grad=True), torch.zeros(3)
    old, advantages, episode = torch.tensor([-1.0, -2.4, -2.9]), torch.tensor([1.0, 1.0, -2.0]), torch.tensor([0, 0, 1])
    values = loss(Tokens(logprobs, others, old, old, old, old, advantages, episode, others, others))["loss"]
    assert values.tolist() == pytest.approx([-math.exp(0.2), -math.exp(0.2), 2 * math.exp(-0.1)])
