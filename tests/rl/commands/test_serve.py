"""`nibble serve` and `nibble chat`, on a run that the release wrote."""

import json
import os
import signal
import socket
import subprocess
import sys

import openai
import pytest
import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

import nibble
from nibble.rl.commands.cli import app
from tests.support.builders import nibble_command, tiny_glm
from tests.support.paths import ROOT

pytest_plugins = ["tests.support.without_ray"]


def greedy(text, adapter, count=6):
    tokenizer = AutoTokenizer.from_pretrained(tiny_glm())
    ids = torch.tensor([tokenizer.encode(text)])
    said = nibble.load("tiny-glm", adapter=adapter).generate(ids, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(said[0, ids.shape[1] :], skip_special_tokens=True)


def test_chat_answers_each_line_with_the_chosen_checkpoint(released):
    def chat(*arguments):
        keys = "rollout.temperature=1e-6", "rollout.max_tokens=6"
        result = CliRunner().invoke(app, ["chat", "recipe.yaml", *keys, *arguments], input="Hello\n\n/new\nHello\n")
        assert result.exit_code == 0, result.stderr
        return result.stdout

    trained, base = greedy("Hello", released / "adapter"), greedy("Hello", None)
    assert trained != base and (chat(), chat("--checkpoint", "base")) == (f"{trained}\n" * 2, f"{base}\n" * 2)


def test_chat_ends_a_reply_at_a_stop_string(released):
    first = greedy("Hello", released / "adapter", count=1)
    assert first != greedy("Hello", released / "adapter", count=2)
    keys = "rollout.temperature=1e-6", "rollout.max_tokens=2", f"rollout.stop={json.dumps([first])}"
    result = CliRunner().invoke(app, ["chat", "recipe.yaml", *keys], input="Hello\n")
    assert result.stdout == f"{first}\n" and "loading" in result.stderr and "was cut" not in result.stderr


def test_a_port_that_is_taken_is_named(released):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in nibble_command("serve", "recipe.yaml", "--port", port, status=2).stderr


@pytest.mark.slow
def test_serve_answers_the_real_client_until_it_is_told_to_end(released):
    command = [sys.executable, "-m", "nibble", "serve", "recipe.yaml", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    ) as server:
        try:
            url, key = (server.stdout.readline().strip().partition("=")[2] for _ in range(2))
            keys = {"model": "any", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6}
            answer = openai.OpenAI(base_url=url, api_key=key).chat.completions.create(temperature=1e-320, **keys)
            assert url.startswith("http://127.0.0.1:")
            assert answer.choices[0].message.content == greedy("Hello", released / "adapter")
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=url, api_key="other").chat.completions.create(**keys)
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
