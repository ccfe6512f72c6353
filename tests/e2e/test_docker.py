"""The files in docker/, under the tools that can read them with no Docker engine and no Kubernetes."""

import json
import os
import re
import shlex
import subprocess
from importlib.metadata import version

import kubernetes_validate
import pytest
import yaml

from nibble.core.errors import InputError
from nibble.rl.recipe.loading import load_recipe
from tests.support.commands import BIN, Command
from tests.support.paths import ROOT

DOCKER = ROOT / "docker"


def edited(name, old="", new=""):
    text = (DOCKER / name).read_text()
    assert old in text
    return text.replace(old, new, 1)


def lint(tmp_path, text):
    (tmp_path / "Dockerfile").write_text(text)
    # Its slow checks would ask registries about the base images.
    flags = ["--slow-checks=off", "--fail-level=warning", f"--context={ROOT}"]
    return subprocess.run([BIN / "tally", "lint", *flags, tmp_path / "Dockerfile"], capture_output=True, text=True)


@pytest.mark.slow
def test_the_dockerfile_passes_its_linter(tmp_path):
    result = lint(tmp_path, edited("Dockerfile"))
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("WORKDIR", "WORKDRI"),
        ("ubuntu:24.04", "ubuntu"),
        ("install -y", "install"),
        ("COPY docker/sglang", "COPY tests"),
    ],
)
def test_a_broken_dockerfile_does_not(tmp_path, old, new):
    assert lint(tmp_path, edited("Dockerfile", old, new)).returncode


def test_the_image_is_given_every_package():
    packages = ["nibble", *(path.name for path in (ROOT / "nibble").iterdir() if path.is_symlink())]
    assert {f"!{name}" for name in packages} <= set((ROOT / ".dockerignore").read_text().split())


def test_the_image_has_the_sglang_that_make_installs():
    (pinned,) = re.findall(r"^sglang==(\S+)", (ROOT / "docker/sglang/gpu.in").read_text(), re.MULTILINE)
    assert f"FROM lmsysorg/sglang:v{pinned} AS cuda" in edited("Dockerfile")


def test_the_image_is_given_every_script_that_the_ray_job_runs():
    scripts = re.findall(r"/opt/nibble/(docker/[\w.]+)", edited("rayjob.yaml"))
    assert len(scripts) == 2 and all(os.access(ROOT / name, os.X_OK) for name in scripts)
    assert {f"!{name}" for name in scripts} <= set((ROOT / ".dockerignore").read_text().split())


def compose_config(text, token="secret"):
    fetched = ROOT / ".tools/compose/bin/docker-compose"  # By `make compose`, if Docker has no plugin.
    program = [fetched] if fetched.exists() else ["docker", "compose"]
    command = [*program, "--project-directory", DOCKER, "--file", "-", "config", "--format", "json"]
    environment = os.environ | {"RAY_AUTH_TOKEN": token}
    return subprocess.run(command, input=text, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_compose_file_is_valid_and_publishes_only_on_loopback():
    result = compose_config(edited("compose.yaml"))
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert services["head"]["volumes"] == services["worker"]["volumes"]
    from ray.scripts.scripts import start

    for service in services.values():
        assert service["command"][:2] == ["ray", "start"]
        start.make_context("start", service["command"][2:])  # Parses them, and starts nothing.
    assert "export RAY_AUTH_TOKEN" in compose_config(edited("compose.yaml"), token="").stderr


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [("shm_size", "shm_siez"), ("- data:", "- dtaa:"), ("5s", "soon")])
def test_a_broken_compose_file_is_not(old, new):
    result = compose_config(edited("compose.yaml", old, new))
    assert result.returncode and new.strip("- :") in result.stderr


def check_ray_job(text):
    """KubeRay's own schema is in no package, so its fields are checked only as far as Ray reads them."""
    from ray.autoscaler._private.kuberay.autoscaling_config import _generate_available_node_types_from_ray_cr_spec

    claim, job = yaml.safe_load_all(text)
    cluster = job["spec"]["rayClusterSpec"]
    templates = [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    for resource in (claim, *({"apiVersion": "v1", "kind": "PodTemplate", "template": each} for each in templates)):
        kubernetes_validate.validate(resource, "1.34", strict=True)
    for template in templates:
        assert {"claimName": claim["metadata"]["name"]} in [
            volume.get("persistentVolumeClaim") for volume in template["spec"]["volumes"]
        ]
    assert cluster["rayVersion"] == version("ray")
    _, _, _, _, name, *overrides = shlex.split(job["spec"]["entrypoint"])
    recipe = load_recipe(name, overrides)
    groups = _generate_available_node_types_from_ray_cr_spec(cluster).values()
    gpus = sum(group["min_workers"] * group["resources"].get("GPU", 0) for group in groups)
    assert gpus == recipe.trainer.ranks + recipe.rollout.replicas * recipe.rollout.gpus == 16


def test_the_ray_job_is_valid_and_has_the_gpus_of_its_recipe():
    check_ray_job(edited("rayjob.yaml"))


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("preStop:", "prestop:", kubernetes_validate.ValidationError),
        ("Seconds: 900", "Seconds: 15m", kubernetes_validate.ValidationError),
        ("[ReadWriteMany]", "ReadWriteMany", kubernetes_validate.ValidationError),
        ("minReplicas", "minReplica", KeyError),
        ('gpu: "8"', 'gpu: "4"', AssertionError),
        ("model.device=", "model.devcie=", InputError),
    ],
)
def test_a_broken_ray_job_is_not(old, new, error):
    text = edited("rayjob.yaml", old, new)
    with pytest.raises(error):
        check_ray_job(text)


@pytest.mark.skipif(os.geteuid() != 0, reason="the script runs as root")
@pytest.mark.parametrize(
    ("mode", "squashed", "status", "owner"), [(0o755, False, 0, 10001), (0o777, False, 0, 0), (0o755, True, 1, 0)]
)
def test_a_volume_of_roots_becomes_writable_or_the_pod_says_why_not(tmp_path, mode, squashed, status, owner):
    tmp_path.chmod(mode)
    without_chown = ["setpriv", "--bounding-set=-chown", "--inh-caps=-chown"] * squashed
    # By a relative path, as only root may pass through pytest's folders.
    command = Command(".", program=[*without_chown, DOCKER / "claim_volume.sh"], cwd=tmp_path).finish(status)
    assert tmp_path.stat().st_uid == owner and ("root_squash" in command.stderr) == squashed


def supervised(tmp_path, script):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    return Command(tmp_path / "marker", "sh", "-c", script, program=[DOCKER / "supervise.sh"], env=environment)


def test_a_retry_runs_again_unless_the_run_collapsed(tmp_path):
    for status in (0, 1, 2, 3):
        assert supervised(tmp_path, f"echo ran; exit {status}").finish(status).stdout == "ran\n"
    retry = supervised(tmp_path, "echo ran").finish(3)
    assert not retry.stdout and f"delete {tmp_path / 'marker'}" in retry.stderr


def test_the_heads_hook_signals_the_run_and_waits_until_it_has_saved(tmp_path):
    run = supervised(tmp_path, "trap 'sleep 1; echo saved; exit 1' TERM; echo up; while :; do sleep 0.1; done")
    try:
        assert run.wait_until(lambda: run.stdout and (tmp_path / "nibble.pid").exists())
        _, job = yaml.safe_load_all(edited("rayjob.yaml"))
        (head,) = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
        hook = head["lifecycle"]["preStop"]["exec"]["command"]
        subprocess.run(hook, env=os.environ | {"TMPDIR": str(tmp_path)}, check=True, timeout=60)
        assert "saved" in run.stdout
        run.finish(1)
    finally:
        run.kill()
