"""What the agents' endpoint adds to a request, over a server that answers at once with a fixed text.

The engine here answers at once too. Both servers get the same requests, from the real `openai` client: a tool loop
under Qwen3's template, whose history grows to 30 turns.
"""

import json
import sys
import tempfile
import threading
import time
from contextlib import closing
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path
from statistics import median
from typing import Any

import openai
from transformers import AutoTokenizer

from nibble.core.turns import assistant, tool_call
from nibble.policy.chat.template import ChatTemplate
from nibble.rollout.engines.interface import Reply
from nibble.rollout.play.agents.runner import AgentRunner
from nibble.rollout.play.episodes import EpisodeSeeds
from nibble.rollout.settings import EnvSettings, RolloutSettings

TARGET_MS, TURNS, EPISODES = 5.0, 30, 5
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS: Any = [{"type": "function", "function": {"name": "multiply", "description": "Multiply.", "parameters": SCHEMA}}]


class FixedAnswer(BaseHTTPRequestHandler):
    protocol_version, wbufsize, disable_nagle_algorithm = "HTTP/1.1", -1, True
    body = b""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()
        self.wfile.write(self.body)

    def log_message(self, *args: Any) -> None:
        pass


def solve(task: dict[str, Any], base_url: str, api_key: str, bare_url: str) -> dict[str, float]:
    clients = {
        name: openai.OpenAI(base_url=url, api_key=api_key) for name, url in (("bare", bare_url), ("ours", base_url))
    }
    messages: list[Any] = [{"role": "user", "content": "Multiply these, again and again. " * 20}]
    times: dict[str, list[float]] = {name: [] for name in clients}
    for turn in range(TURNS):
        for name, client in clients.items():
            start = time.perf_counter()
            said = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message
            times[name].append(1000 * (time.perf_counter() - start))
        assert said.tool_calls
        messages += [said.model_dump(), {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": f"{turn}"}]
    return {"reward": 0} | {name: median(own) for name, own in times.items()}


def main() -> int:
    call = {"id": "1", "type": "function", "function": {"name": "multiply", "arguments": '{"a": 6, "b": 7}'}}
    FixedAnswer.body = json.dumps({"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}).encode()
    with tempfile.TemporaryDirectory() as name, ThreadingHTTPServer(("127.0.0.1", 0), FixedAnswer) as bare:
        threading.Thread(target=bare.serve_forever, daemon=True).start()
        tokenizer: Any = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        tokenizer.chat_template = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
        tokenizer.save_pretrained(folder := Path(name))
        (folder / "tasks.jsonl").write_text('{"task": 1}\n')
        template, said = ChatTemplate(folder), assistant("", calls=[tool_call("multiply", {"a": 6, "b": 7})])
        ids = template.with_tools(TOOLS).written_message(template.encode("\n"), said)
        args = {"data": str(folder / "tasks.jsonl"), "bare_url": f"http://127.0.0.1:{bare.server_port}/v1"}
        env = EnvSettings(agent=f"{Path(__file__).absolute()}:solve", args=args)
        with closing(AgentRunner(env, template, RolloutSettings(), 32_768, {})) as runner:
            play = partial(runner.play, generate=lambda requests: [Reply(ids, (), False) for _ in requests])
            episodes = [play([EpisodeSeeds(0, number)])[0] for number in range(EPISODES)]
    assert all(episode.branches == 1 for episode in episodes), episodes[0].failure
    ours, fixed = (median(episode.info[name] for episode in episodes) for name in ("ours", "bare"))
    print(f"a request takes {ours:.1f} ms, and {fixed:.1f} ms with a fixed answer: {ours / fixed:.2f}x")
    print(f"the endpoint adds {ours - fixed:.1f} ms. The target is under {TARGET_MS:g} ms")
    return int(ours - fixed >= TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
