"""What conftest.py hides from every test, and what it lets through."""

import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub

from nibble.rl.watch.tracking import _is_logged_in
from tests.support.commands import Command

SETTINGS = {
    "NIBBLE_WAIT_SECONDS": "1",
    "RAY_AUTH_MODE": "token",
    "WANDB_API_KEY": "a" * 40,
    "HF_TOKEN": "hf_variable",
    "FORCE_COLOR": "1",
}
FILES = {
    ".netrc": "machine api.wandb.ai login user password secret\n",
    ".gitconfig": "[user]\nname = Someone\n",
    ".cache/huggingface/token": "hf_file",
    ".config/wandb/settings": "[default]\nentity = someone\n",
    ".config/uv/uv.toml": "concurrent-downloads = 3\n",
    "runs/mario-tiny/metrics.jsonl": "",
}


def test_a_test_has_no_runs_no_settings_and_no_logins():
    assert not list(Path.cwd().iterdir())
    assert not SETTINGS.keys() & os.environ.keys()
    assert not _is_logged_in() and huggingface_hub.get_token() is None
    assert not Path("~/.config/wandb").expanduser().exists()
    assert not subprocess.run(["git", "config", "user.name"], capture_output=True).stdout


def test_a_user_who_has_them_all_keeps_only_the_means_to_download(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "test_downloads.py").write_text(
        "import os, pathlib\n"
        "def test_downloads():\n"
        "    assert os.environ['HF_HUB_ETAG_TIMEOUT'] == os.environ['UV_HTTP_TIMEOUT'] == '77'\n"
        "    assert 'concurrent-downloads' in pathlib.Path('~/.config/uv/uv.toml').expanduser().read_text()\n"
    )
    user = os.environ | SETTINGS | {"HOME": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "77", "UV_HTTP_TIMEOUT": "77"}
    tests = f"{__file__}::{test_a_test_has_no_runs_no_settings_and_no_logins.__name__}", "test_downloads.py"
    command = Command(*tests, program=(sys.executable, "-m", "pytest", "-pno:cacheprovider"), env=user, cwd=tmp_path)
    assert "2 passed" in command.finish().stdout
