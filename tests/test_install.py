"""nibble as users install it. Each test installs it alone, beside the third-party packages of this environment."""

import ast
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.commands import Command, read_metrics
from tests.test_docs import DOCS, blocks

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
UV = ROOT / ".tools/bin/uv" if (ROOT / ".tools/bin/uv").exists() else "uv"
BRIEF = ["sft.steps=2", "sft.teacher_episodes=1", "dapo.steps=1", "dapo.groups=1", "dapo.group_size=2"]
BRIEF += ["dapo.max_rounds=1", "eval.episodes=1"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def required_by(requirements):
    """The distributions that installing `requirements` brings."""
    seen, waiting = set(), [Requirement(text) for text in requirements]
    while waiting:
        wanted = waiting.pop()
        for extra in {"", *wanted.extras}:
            if (key := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(key)
                its_own = map(Requirement, metadata.requires(wanted.name) or ())
                waiting += [each for each in its_own if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files as they stand, as a checkout may have no history, or uncommitted changes."""
    folder = tmp_path_factory.mktemp("repository")
    listing = "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    for name in run("git", "-c", f"safe.directory={ROOT}", *listing, cwd=ROOT).split("\0"):  # Whoever owns it.
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All files"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments, cwd=folder)
    return folder


def environment_with_dependencies(folder):
    """Links, as a copy would be 6 GB. The dev extra's packages, and the editable install, are left out."""
    run(UV, "venv", "--python", sys.executable, folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in map(metadata.distribution, required_by(PROJECT["project"]["dependencies"])):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if name.endswith(".dist-info"):  # uv does not look behind a link.
                shutil.copytree(distribution.locate_file(name), packages / name)
            elif not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return folder / "bin"


def install(repository, tmp_path, source):
    """Gives the options with which a `Command` runs it in an empty folder."""
    programs = environment_with_dependencies(tmp_path / "venv")
    if source == "wheel":
        # By way of the source distribution. With no interpreter named, uv may download one.
        run(UV, "build", "--python", programs / "python", "--out-dir", tmp_path / "dist", repository)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        package = f"git+{repository.as_uri()}"
    # With no dependencies, as an upgrade would write through the links.
    run(UV, "pip", "install", "--no-deps", "--python", programs / "python", package)
    run(UV, "pip", "check", "--python", programs / "python")

    (empty := tmp_path / "empty").mkdir()
    plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    script = f"from importlib.util import find_spec\nfor name in {PACKAGES}: print(find_spec(name).origin)\n"
    script += "assert not find_spec('tests') and not find_spec('pytest')"
    origins = run(programs / "python", "-c", script, cwd=empty, env=plain).splitlines()
    plugins = "from importlib import metadata\nfrom rollout.sglang.server import PLUGIN\n"
    plugins += "for one in metadata.distributions(path=[str(PLUGIN)]): print(*sorted(one.entry_points.names))"
    assert run(programs / "python", "-c", plugins, cwd=empty, env=plain) == "nibble_patience nibble_readback\n"
    assert all(Path(origin).resolve().is_relative_to(programs.parent.resolve()) for origin in origins)
    return {"program": [programs / "nibble"], "cwd": empty, "env": plain}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_from_an_empty_folder(repository, tmp_path, source):
    options = install(repository, tmp_path, source)
    Command("train", "mario-tiny", *BRIEF, **options).finish()
    assert [row["stage"] for row in read_metrics(options["cwd"] / "runs/mario-tiny")] == ["sft", "sft", "dapo"]


@pytest.mark.slow
def test_the_docs_environment_learns_from_an_installed_wheel(repository, tmp_path):
    options = install(repository, tmp_path, "wheel")
    (code,), (recipe,), (commands,) = (blocks(DOCS / "your-environment.md", kind) for kind in ("python", "yaml", "sh"))
    assert len(code.splitlines()) < 40
    (options["cwd"] / "corridor.py").write_text(code)
    (options["cwd"] / "corridor.yaml").write_text(recipe)
    for line in commands.splitlines():
        Command(*shlex.split(line)[1:], **options).finish()
    cloned, *_, last = (row for row in read_metrics(options["cwd"] / "runs/corridor") if "eval/reward" in row)
    assert cloned["eval/reward"] < 1 and last["eval/reward"] > 2 and last["eval/is_success"] > 0.8  # The most is 3.
    assert "<svg" in (options["cwd"] / "report.html").read_text()


def test_the_dependencies_bring_all_that_nibble_imports():
    """Also what a short run never reaches."""
    imported = set()
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    optional = {"transformer_engine", "sglang"}  # An extra, and what runs in SGLang's own environment.
    brought, providers = required_by(PROJECT["project"]["dependencies"]), metadata.packages_distributions()
    others = imported - {*PACKAGES, *optional, *sys.stdlib_module_names}
    assert {name for name in others if not brought & set(map(canonicalize_name, providers.get(name, ())))} == set()
