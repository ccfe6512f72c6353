"""nibble as users install it. It is installed alone, beside the third-party packages of this environment."""

import ast
import ipaddress
import os
import re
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

from tests.e2e.test_docs import DOCS, blocks
from tests.support.commands import Command, read_metrics
from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = sorted(path.name for path in (ROOT / "nibble").iterdir() if path.is_symlink())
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
        if (ROOT / name).is_file() or (ROOT / name).is_symlink():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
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


def install(repository, folder, source):
    """Gives the options with which a `Command` runs it, among a user's modules that have our folders' names."""
    programs = environment_with_dependencies(folder / "venv")
    if source == "wheel":
        # By way of the source distribution. With no interpreter named, uv may download one.
        run(UV, "build", "--python", programs / "python", "--out-dir", folder / "dist", repository)
        (package,) = (folder / "dist").glob("*.whl")
    else:
        package = f"git+{repository.as_uri()}"
    # With no dependencies, as an upgrade would write through the links.
    run(UV, "pip", "install", "--no-deps", "--python", programs / "python", package)
    run(UV, "pip", "check", "--python", programs / "python")

    (work := folder / "work").mkdir()
    plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    script = f"from importlib import metadata, util\nfor name in {PACKAGES}:\n"
    script += "    print(util.find_spec('nibble.' + name).origin)\n"
    script += "tops = {file.parts[0] for file in metadata.files('nibble-rl') if 'dist-info' not in str(file)}\n"
    script += "assert tops == {'..', 'nibble'} and not util.find_spec('pytest'), tops"
    origins = run(programs / "python", "-c", script, cwd=work, env=plain).splitlines()
    plugins = "from importlib import metadata\nfrom nibble.rollout.engines.sglang.server import PLUGIN\n"
    plugins += "for one in metadata.distributions(path=[str(PLUGIN)]): print(*sorted(one.entry_points.names))"
    names = run(programs / "python", "-c", plugins, cwd=work, env=plain).split()
    assert names == ["nibble_lora", "nibble_models", "nibble_patience", "nibble_readback"]
    assert all(Path(origin).resolve().is_relative_to(programs.parent.resolve()) for origin in origins)
    for name in PACKAGES:  # Ray puts the working folder first on each actor's path.
        (work / f"{name}.py").write_text("raise RuntimeError('the user has a module of this name')")
    return {"program": [programs / "nibble"], "cwd": work, "env": plain}


def installed_files(options):
    (package,) = options["program"][0].parents[1].glob("lib/*/site-packages/nibble")
    files = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(package)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    return install(repository, tmp_path_factory.mktemp("wheel"), "wheel")


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return install(repository, tmp_path_factory.mktemp("git"), "git")


@pytest.fixture(scope="module")
def demo(from_git):
    """The folder of a new user's first run, who is not logged in to wandb. `trace` has the run's network calls."""
    plain = {
        name: value for name, value in from_git["env"].items() if not name.startswith(("WANDB_", "HF_HUB_OFFLINE"))
    }
    strace = ["strace", "-f", "--seccomp-bpf", "--trace=bind,connect,sendto,sendmsg,sendmmsg", "-s0", "-o", "trace"]
    options = from_git | {"program": [*strace, *from_git["program"]], "env": plain | {"NETRC": os.devnull}}
    Command("train", "mario-tiny", *BRIEF, **options).finish()
    return from_git["cwd"]


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_the_same_files_and_only_nibble(from_wheel, from_git):
    """So what runs from one runs from the other."""
    files = installed_files(from_wheel)
    assert "recipes/mario-tiny.yaml" in files and files == installed_files(from_git)


@pytest.mark.slow
def test_the_demo_trains_from_a_git_url(demo):
    assert [row["stage"] for row in read_metrics(demo / "runs/mario-tiny")] == ["sft", "sft", "dapo"]


@pytest.mark.slow
def test_a_run_listens_only_on_loopback_and_connects_to_nothing_outside(demo):
    trace = (demo / "trace").read_text()
    calls = re.findall(r'(\w+)\(.*port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace)
    assert {"bind", "connect"} <= {call for call, _, _ in calls}
    assert {(call, host) for call, _, host in calls if not ipaddress.ip_address(host).is_loopback} == set()
    assert "53" not in {port for _, port, _ in calls}  # A resolver on loopback would pass a look-up on.


@pytest.mark.slow
def test_the_docs_environment_learns_from_an_installed_wheel(from_wheel):
    page, section = DOCS / "tasks-and-data.md", "Your own environment"
    (code,), (recipe,), (commands,) = (blocks(page, kind, section) for kind in ("python", "yaml", "sh"))
    assert len(code.splitlines()) < 40
    (from_wheel["cwd"] / "corridor.py").write_text(code)
    (from_wheel["cwd"] / "corridor.yaml").write_text(recipe)
    # Once it is learnt, each step would play ten rounds in search of groups with different rewards.
    until_learnt = "dapo.target={metric: env/is_success, value: 0.9, steps: 2}"
    for _, name, *arguments in map(shlex.split, commands.splitlines()):
        Command(name, *arguments, *[until_learnt] * (name == "train"), **from_wheel).finish()
    cloned, *_, last = (row for row in read_metrics(from_wheel["cwd"] / "runs/corridor") if "eval/reward" in row)
    assert cloned["eval/reward"] < 1 and last["eval/reward"] > 2 and last["eval/is_success"] > 0.8  # The most is 3.
    assert "<svg" in (from_wheel["cwd"] / "report.html").read_text()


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
    others = imported - {"nibble", *optional, *sys.stdlib_module_names}
    assert {name for name in others if not brought & set(map(canonicalize_name, providers.get(name, ())))} == set()
