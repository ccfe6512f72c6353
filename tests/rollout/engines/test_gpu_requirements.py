"""SGLang's GPU build, resolved against the package index. Nothing is installed."""

import re
import subprocess
import sys

import pytest

from tests.e2e.test_install import ROOT, UV

ENGINE = ROOT / "docker/sglang"


def listed(text):
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def resolve(*options):
    target = "--python", sys.executable, "--python-version=3.13", "--python-platform=x86_64-manylinux_2_34"
    as_make_does = "--prerelease=allow", "gpu.in", "--constraint=gpu.txt"
    command = [UV, "pip", "compile", "--no-header", "--no-annotate", *target, *as_make_does, *options]
    return subprocess.run(command, cwd=ENGINE, capture_output=True, text=True)


@pytest.mark.slow
def test_the_locked_packages_resolve_to_exactly_their_pins():
    result = resolve("--excludes=gpu-unlocked.txt")
    assert result.returncode == 0, result.stderr
    assert listed(result.stdout) == listed((ENGINE / "gpu.txt").read_text())


@pytest.mark.slow
def test_the_unlocked_packages_resolve_with_them():
    result, names = resolve(), "|".join(listed((ENGINE / "gpu-unlocked.txt").read_text()))
    absence = rf"Because (?:there is no version of|only) ({names})\b|({names})\S* was not found"
    if absent := re.search(absence, " ".join(result.stderr.split())):
        pytest.skip(f"this index lacks the {absent[1] or absent[2]} that SGLang needs, so it cannot give the GPU build")
    assert result.returncode == 0, result.stderr
