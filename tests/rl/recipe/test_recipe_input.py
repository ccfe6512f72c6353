"""Recipes as people write them."""

import itertools
import os
import sys

import pytest
from omegaconf import OmegaConf
from typer.testing import CliRunner

from nibble.rl.commands.cli import app
from nibble.rl.recipe.loading import load_recipe, shipped_recipes
from nibble.rl.recipe.paths import located
from nibble.rl.recipe.schema import Recipe
from nibble.rl.recipe.stored import dump_recipe

START = "run_dir: r\nmodel: {base: tiny-glm}\n"
ARGS = f"{START}env:\n  id: e\n  args:\n    "  # What follows is on line 6.
LIKE_OMEGACONF = ARGS + "\n    ".join(
    [
        "scalars: [1-1, 1_000, 1e3, 5e-4, 007, 08, 0x10, 1.10, no, On, ~, 2024-01-31, '010', '8:30', !!str 1, é]",
        "blank:",
        "a: &a {x: 1, y: 2}",
        "b: &b {y: 3, z: 4, 5: 6}",
        "merged: {w: 0, <<: [*a, *b], x: 7}",
        "order: ${oc.dict.keys:.merged}",
        "references: ['${run_dir}/${..a.x}', '${model}', '\\${plain}', '\\???', '${oc.select:absent,3}']",
        "variables: ['${oc.env:WHO}', '${oc.env:ABSENT_HERE,4}', '${oc.decode:${oc.env:COUNT}}']",
        "made: ['${oc.coerce:int,${oc.env:COUNT}}', '${oc.create:{k: [1]}}', '${oc.dict.values:env.args.a}']",
        "path: !!python/object/apply:pathlib.PosixPath [a, b]",
    ]
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(content):
    with open("r.yaml", "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return "r.yaml"


def refusal(*arguments):
    result = CliRunner().invoke(app, ["plan", *arguments], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    assert len(result.stderr) < 2000
    return result.stderr


def growing(first, template):
    """Each line holds the one before it ten times."""
    lines = [f"k{n}: &k{n} " + template.replace("@", f"k{n - 1}") for n in range(1, 12)]
    return ARGS + "\n    ".join([f"k0: &k0 {first}", *lines])


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n \r\n"),
        lambda text: f"---\n{text}...\n",
        lambda text: text.replace("5.0e-4", "5e-4").replace("steps: 300", "steps: 3e2"),
        lambda text: f"{text}eval:\nwandb:\n  # mode: online\n",
    ],
)
def test_another_spelling_gives_the_same_recipe(change):
    assert load_recipe(write(change(shipped_recipes()["mario-tiny"].read_text()))) == load_recipe("mario-tiny")


def test_values_references_and_merges_mean_what_they_do_in_omegaconf(monkeypatch):
    monkeypatch.setenv("WHO", "me")
    monkeypatch.setenv("COUNT", "3")
    expected = OmegaConf.to_container(OmegaConf.load(write(LIKE_OMEGACONF)), resolve=True)
    assert repr(load_recipe("r.yaml")) == repr(Recipe.model_validate(expected))


@pytest.mark.parametrize("off", ["off", "'off'", "false"])
def test_wandb_off_is_disabled(off):
    assert load_recipe(write(f"{START}wandb:\n  mode: {off}")).wandb.mode == "disabled"
    assert load_recipe("mario-tiny", [f"wandb.mode={off}"]).wandb.mode == "disabled"


@pytest.mark.parametrize("name", ["2024", "1.10", "010", "8:30", "1e3", "1_0", "2024-01-31"])
def test_a_number_as_a_path_stays_as_it_was_written(name):
    recipe = load_recipe(write(f"{START}rollout:\n  sglang:\n    adapter_dir: {name}"), [f"run_dir={name}"])
    assert recipe.run_dir == recipe.rollout.sglang.adapter_dir == name


def test_paths_may_have_a_tilde_spaces_and_accents(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.rename(write(f"{START}sft:\n  data: ~/mes données.jsonl"), "ma recette é.yaml")
    recipe = located(load_recipe("~/ma recette é.yaml", ["run_dir=~/été 1"]))
    assert (recipe.run_dir, recipe.sft.data) == (f"{tmp_path}/été 1", f"{tmp_path}/mes données.jsonl")


def test_an_override_with_no_value_is_null_and_says_so(caplog, monkeypatch):
    monkeypatch.setattr("nibble.rl.recipe.loading.log.handlers", [caplog.handler])
    assert load_recipe("mario-tiny", ["sft="]).sft is None
    assert "the override sft= has no value" in caplog.text


@pytest.mark.parametrize(
    ("saved", "later", "expected"),
    [
        ([], ["dapo.loss=gspo", "dapo.importance=mask"], (3e-4, 4e-4, 0.5)),
        (["dapo.loss=gspo", "dapo.importance=mask"], ["dapo.loss=dapo", "dapo.importance=truncate"], (0.2, 0.28, 0)),
        (["dapo.loss=gspo", "dapo.clip_low=0.2", "dapo.importance=mask", "dapo.importance_low=0"], [], (0.2, 4e-4, 0)),
    ],
)
def test_a_saved_recipe_does_not_hand_one_losss_defaults_to_another(saved, later, expected):
    dapo = load_recipe(write(dump_recipe(load_recipe("mario-tiny", saved))), later).dapo
    assert (dapo.clip_low, dapo.clip_high, dapo.importance_low) == expected


def test_a_saved_recipe_comes_back_whatever_its_strings_hold():
    pieces = ["", "\\", "${", "a}", "???", " \n"]
    texts = sorted({"".join(some) for some in itertools.product(pieces, repeat=3)})
    texts += ["1e3", "5e-4", "010", "8:30", "1_0", "no", "~", "null", "2024-01-31", "=", "<<", "é\u2028\x85\ufeff\0😀"]
    args = {"texts": texts, "keys": dict.fromkeys(texts, 1), "others": {1: [1e-5, 1e22, float("inf"), None, True]}}
    recipe = Recipe(run_dir="${a}/1e3", model={"base": "???"}, env={"id": "e", "args": args}, dapo={})
    assert load_recipe(write(dump_recipe(recipe))) == recipe


BAD_FILES = {
    "line 4: dapo.lrr is not a recipe key: did you mean dapo.lr?": f"{START}dapo:\n  lrr: 1",
    "line 3: rollout.groups is not a recipe key: did you mean dapo.groups?": f"{START}rollout: {{groups: 2}}",
    "line 3: sft.learning_rate is not a recipe key: did you mean sft.lr?": f"{START}sft: {{learning_rate: 1}}",
    "line 3: lr is not a recipe key: did you mean sft.lr or dapo.lr?": f"{START}lr: 1",
    "line 3: dapo.lr is not a recipe key: in a file, indent": f"{START}dapo.lr: 1",
    "line 3: cannot read it as YAML (found duplicate key run_dir)": f"{START}run_dir: s",
    "line 6: duplicate key 1": f"{ARGS}a: {{1: x, 1: y}}",
    "line 5: sft.steps is 1.5": f"{START}sft:\n  lr: 1\n  steps: 1.5",
    "line 3: sft.lr is 'x'": f"{START}dapo: &d {{lr: x}}\nsft:\n  <<: *d",
    "line 3: rollout.history is 'some'": f"{START}rollout: {{history: some}}",
    "line 3: sft.data is False": f"{START}sft: {{data: no}}",
    "line 3: eval is null": f"{START}eval: null",
    "line 2: model.base is required": "run_dir: r\nmodel:\n",
    "line 3: sft is empty": f"{START}sft:\ndapo: {{}}",
    "line 3: YAML reads a number with a leading 0 as octal": f"{START}seed: 010",
    "line 6: YAML reads digits with a colon": f"{ARGS}start: 8:30",
    "line 6: YAML reads digits joined by _": f"{ARGS}level: 1_1",
    "line 3: cannot read it as YAML (but found another document)": f"{START}---\nseed: 1",
    "line 4: cannot read it as YAML": f"{START}sft: [1\nseed: 1",
    "or no-break spaces": f"{START}seed:\xa00\nsft: {{}}",
    "indent with spaces, not tabs": f"{START}sft:\n\tlr: 1",
    "line 3: it holds a control character, or bytes that are not UTF-8": f"{START}# é".encode("latin-1"),
    "line 1: it holds a control character, or bytes that are not UTF-8": START.encode("utf-16"),
    "no name or path holds a NUL": f'{START}sft: {{data: "d\\01"}}',
    "is not a recipe: write key: value": "- a",
    "line 3: cannot read it as YAML (found unhashable key)": f"{START}? [a]\n: 1",
    "line 3: seed is ???": f"{START}seed: ???",
    "line 3: cannot read seed (Interpolation key 'absent' not found)": f"{START}seed: ${{absent}}",
    "line 6: env.args.key needs the environment variable UNSET: set it": f"{ARGS}key: ${{oc.env:UNSET}}",
    "line 6: cannot read env.args.a": f"{ARGS}a: ${{unclosed",
    "line 3: cannot read it as YAML (could not determine": f"{START}seed: !!python/object/apply:os.mkdir [made]",
    "line 6: cannot read it as YAML (YAML recursive aliases": f"{ARGS}a: &a {{<<: *a}}",
    "its references lead to each other": f"{ARGS}a: ['${{..b}}']\n    b: ['${{..a}}']",
    "YAML node expansion exceeds": growing("x", f"[{'*@, ' * 10}]"),
    "exceeds the configured limit": growing("{x: 1}", f"{{<<: [{'*@, ' * 10}]}}"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_status_2_and_its_line(message):
    assert message in refusal(write(BAD_FILES[message]))
    assert os.listdir() == ["r.yaml"]


BAD_OVERRIDES = {
    "the override dapo.lr=fast: dapo.lr is 'fast'": "dapo.lr=fast",
    "the override dappo.lr=1: dappo is not a recipe key: did you mean dapo?": "dappo.lr=1",
    "the override model.lora=...: model.lora.rnk is not": "model.lora={rnk: 1}",
    "with the override rollout.gpus=2: rollout: the embedded engine": "rollout.gpus=2",
    "the override seed=010: YAML reads": "seed=010",
    "the override run_dir=...: YAML drops what follows a #": "run_dir=ééé #1",
    "the override run_dir=...: it holds a control character, or bytes": "run_dir=\udce9",
    "the override run_dir=...: cannot read run_dir": "run_dir=${",
    "the override env.args.a=...: YAML would drop": "env.args.a=b #1",
    "the override env.args.b=...: YAML would drop": "env.args.b=[1] #2",
    "the override env.args.colour=#fff: YAML would drop": "env.args.colour=#fff",
}


@pytest.mark.parametrize("message", BAD_OVERRIDES)
def test_a_bad_override_is_named(message):
    assert message in refusal("mario-tiny", BAD_OVERRIDES[message])


@pytest.mark.parametrize("source", [".", "fifo", os.devnull, "~no-such-user/r.yaml", "x" * 300], ids=lambda s: s[:20])
def test_what_is_no_file_is_refused(source):
    os.mkfifo("fifo")
    assert "is not a file" in refusal(source)


@pytest.mark.parametrize(
    "section",
    [
        "{api_key:hunter2}",
        "{flags: hunter2}",
        "{flags: [hunter2}",
        "{flags: [*hunter2]}",
        "{flags: [!hunter2 a]}",
        "{timeout: !!int hunter2}",
        "{flags: ['${hunter2}']}",
        "{flags: ['${a hunter2']}",
        "hunter2",
    ],
)
def test_an_error_repeats_nothing_from_under_rollout_sglang(section):
    assert "hunter2" not in refusal(write(f"{START}rollout:\n  sglang: {section}"))
    assert "hunter2" not in refusal("mario-tiny", f"rollout.sglang={section}")
    assert "hunter2" not in refusal("mario-tiny", f"rollout={{sglang: {section}}}")


@pytest.mark.parametrize("then", ["hunter2", "seed=${rollout.sglang.python}"])
def test_nor_does_it_by_way_of_another_override(then):
    assert "hunter2" not in refusal("mario-tiny", "rollout.sglang.python=hunter2", then)


@pytest.mark.parametrize("call", ["oc.coerce:planted.Kind,1", "oc.${run_dir}:planted.Kind,1", "plant:"])
def test_a_recipe_runs_no_code(call, tmp_path, monkeypatch):
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    OmegaConf.register_resolver("plant", lambda: __import__("planted"))
    try:
        assert "a recipe cannot" in refusal("mario-tiny", "run_dir=coerce", f"seed=${{{call}}}")
        assert "planted" not in sys.modules
        unbounded = OmegaConf.create({"run_dir": "coerce", "seed": f"${{{call}}}"})
        OmegaConf.select(unbounded, "seed", throw_on_resolution_failure=False)
        assert sys.modules.pop("planted"), "OmegaConf, left to itself, does import it"
    finally:
        OmegaConf.clear_resolver("plant")


MARKED_TEXTS = [
    *("&bold text", "*x", "!x y", "! x", "|", "> quote", "%", "@me", "`code`", "a: b", "[x]", "{x}", "- item", "? x"),
    *("yes", "~", "--- x", "'a' or 'b'", '"Hi" she said', "one\ntwo", " indented", "a  \n\n b"),
]


@pytest.mark.parametrize("text", MARKED_TEXTS)
def test_an_override_of_a_text_is_taken_as_typed(text):
    assert load_recipe("mario-tiny", [f"chat.system={text}"]).chat.system == text


def test_an_override_of_a_text_may_still_be_quoted_null_or_a_reference():
    texts = {"'a #1'": "a #1", '"a\\nb"': "a\nb", "'null'": "null", "null": None, "on ${model.base}": "on tiny-glm"}
    assert {text: load_recipe("mario-tiny", [f"chat.system={text}"]).chat.system for text in texts} == texts


@pytest.mark.parametrize(
    "override",
    [*(f"env.args.a={text}" for text in ("&bold text", "! x", "|", ">", "--- x", "a\nb")), "chat={system: &bold text}"],
)
def test_elsewhere_what_yaml_would_drop_is_refused(override):
    assert "YAML would drop or change some of this text: put it in quotes" in refusal("mario-tiny", override)
