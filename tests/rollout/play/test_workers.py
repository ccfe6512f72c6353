"""Users' environments and rewards run as they would in a program of their own."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection
from pathlib import Path
from textwrap import dedent, indent

import psutil
import pytest

from nibble.core.errors import InputError
from nibble.core.seeds import derive_seed
from nibble.policy.chat.template import ChatTemplate
from nibble.rollout.engines.interface import Reply
from nibble.rollout.play.episodes import EpisodeSeeds
from nibble.rollout.play.runner import EpisodeRunner
from nibble.rollout.play.workers.inside import Imports
from nibble.rollout.play.workers.process import Process
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.support.builders import tiny_glm

pytestmark = pytest.mark.timeout(120)
AS_ENVIRONMENT = """
import gymnasium

class Env(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return "?", {}

    def step(self, action):
        result = reward(action)
        info = result if isinstance(result, dict) else {"reward": result}
        return None, info.pop("reward"), True, False, info
"""


@pytest.fixture(scope="module")
def template():
    return ChatTemplate(tiny_glm())


@pytest.fixture(params=["reward", "environment"])
def player_of(request, template):
    """From the body of `reward(reply)`, a function that plays an episode for each of its replies."""

    def make(body, top="", **keys):
        Path("mine.py").write_text(
            f"{dedent(top)}\ndef reward(reply):\n{indent(dedent(body), '    ')}\n{AS_ENVIRONMENT}"
        )
        Path("rows.jsonl").write_text('{"prompt": "?"}')
        prompts = {"id": "nibble/Prompts-v0", "args": {"data": "rows.jsonl", "reward": "mine.py:reward"}}
        env = EnvSettings(**prompts if request.param == "reward" else {"id": "mine.py:Env"}, **keys)
        runner = stack.enter_context(closing(EpisodeRunner(env, template, RolloutSettings(), None)))

        def play(*replies):
            seeds = [EpisodeSeeds(0, number) for number in range(len(replies))]
            said = {derive_seed(number, 0): template.encode(reply) for number, reply in enumerate(replies)}
            return runner.play(seeds, lambda requests: [Reply(said[one.seed], (), False) for one in requests])

        play.close = runner.close
        return play

    with ExitStack() as stack:
        yield make


def rewards(episodes):
    assert not [episode.failure for episode in episodes if episode.failure]
    return [episode.reward for episode in episodes]


def has_ended(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_math_verify_can_set_its_alarm(player_of):
    body = """
    try:
        return verify(parse("$\\\\frac{1}{2}$"), parse(reply))
    except Exception:
        return 0
    """
    assert rewards(player_of(body, "from math_verify import parse, verify")("$0.5$", "$0.6$")) == [1, 0]


def test_calls_that_wait_overlap_on_any_number_of_cores(player_of):
    count = min(os.process_cpu_count() + 6, 64)
    body = f"""
    Path("here-" + reply).touch()
    while len(list(Path().glob("here-*"))) < {count}:
        time.sleep(0.05)
    return 1
    """
    play = player_of(body, "import time\nfrom pathlib import Path", timeout=60)
    assert rewards(play(*map(str, range(count)))) == [1] * count


def test_calls_that_compute_do_not_slow_each_other_into_a_timeout(player_of, monkeypatch):
    body = """
    start, until = time.monotonic(), time.process_time() + 0.1
    while time.process_time() < until:
        pass
    return {"reward": 0, "start": start, "end": time.monotonic()}
    """
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    spans = [(episode.info["start"], episode.info["end"]) for episode in player_of(body, "import time")(*"abcdefgh")]
    # A call that the machine keeps waiting at its start can pass for one that waits.
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= 4


def test_a_timeout_kills_what_the_call_started_and_spares_the_others(player_of):
    body = """
    if reply == "a":
        Path("pid").write_text(str(subprocess.Popen(["sleep", "1000"]).pid))
        re.match("(a+)+$", "a" * 100 + "!")
    return 1
    """
    play = player_of(body, "import re, subprocess\nfrom pathlib import Path", timeout=1)
    hung, other = play("a", "b")
    assert hung.stop_reason == "hung" and "in reward" in hung.failure.traceback and other.reward == 1
    assert has_ended(int(Path("pid").read_text())) and rewards(play("b", "b")) == [1, 1]


def test_tensors_arrays_texts_and_none_are_accepted(player_of):
    body = """
    reward = {"a": np.float32(0.5), "b": np.array([2]), "c": np.True_, "d": decimal.Decimal("1.5")}[reply]
    return {"reward": reward, "ok": np.True_, "why": "fine", "pred": None, "parser": lambda: 0, "all": np.ones(2)}
    """
    episodes = player_of(body, "import decimal\nimport numpy as np")(*"abcd")
    assert rewards(episodes) == [0.5, 2, 1, 1.5]
    assert (episodes[0].info, episodes[0].labels) == ({"ok": True}, {"why": "fine"})


def test_workers_share_neither_random_numbers_nor_an_edit_to_the_code(player_of):
    Path("beside.py").write_text("PAY = 1")
    body = 'time.sleep(0.2)\nreturn {"reward": PAY, "a": np.random.rand(), "b": own.random(), "pid": os.getpid()}'
    play = player_of(body, "import os, time\nimport numpy as np\nfrom beside import PAY\nown = np.random.default_rng()")
    Path("beside.py").write_text("PAY = 200")
    Path("mine.py").write_text("half written(")
    episodes = play(*"abcd")
    assert rewards(episodes) == [1] * 4 and len({episode.info["pid"] for episode in episodes}) > 2
    assert len({episode.info[name] for episode in episodes for name in "ab"}) == 8


def test_the_code_may_fork_as_graders_of_programs_do(player_of):
    body = "(own := multiprocessing.Process(target=lambda: os._exit(7))).start()\nown.join()\nreturn own.exitcode"
    assert rewards(player_of(body, "import multiprocessing, os")("a", "b")) == [7, 7]


@pytest.mark.parametrize("limit", ["env.workers", "memory"])
def test_the_number_of_workers_is_bounded_and_closing_ends_them(player_of, monkeypatch, limit):
    if limit == "memory":
        monkeypatch.setattr("nibble.rollout.play.workers.pool.host_ram", lambda: 4 * 100 * 2**20)
        monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    keys = {"workers": 2} if limit == "env.workers" else {}
    play = player_of(
        "time.sleep(0.1)\nreturn os.getpid()", "import os, time\ntime.sleep(0.1)\nheld = b'x' * 50 * 2**20", **keys
    )
    pids = set(rewards(play(*"abcdefgh")))
    assert len(pids) == 2 if limit == "env.workers" else len(pids) <= 2
    play.close()
    assert all(has_ended(int(pid)) for pid in pids)


def test_a_sigterm_to_every_process_fails_no_episode(player_of):
    play = player_of(
        "time.sleep(0.1)\nos.kill(os.getppid(), 15), os.kill(os.getpid(), 15)\nreturn 1", "import os, time"
    )
    before = signal.signal(signal.SIGTERM, lambda *_: None)  # This process may be the first worker's parent.
    try:
        assert rewards(play(*"abcd")) == rewards(play(*"abcdef"))[:4] == [1] * 4
    finally:
        signal.signal(signal.SIGTERM, before)


def test_code_that_cannot_run_twice_runs_once(player_of):
    play = player_of("time.sleep(0.1)\nreturn os.getpid()", "import os, time\nos.mkdir('taken')")
    assert len(set(rewards(play(*"abcdef")))) == 1


def test_code_that_cannot_be_imported_is_refused_at_once(player_of):
    with pytest.raises(InputError, match="RuntimeError: no key"):
        player_of("return 1", "raise RuntimeError('no key')")


@pytest.mark.slow
def test_in_a_program_of_its_own_torch_is_imported_once_prints_avoid_stdout_and_a_kill_leaves_nothing():
    code = """
        import os, re, time
        from pathlib import Path
        import torch
        from nibble.core.scalars import as_number

        print("on import")

        def load():
            return __name__

        def work():
            print("in a call")
            os.system("echo in a program")
            time.sleep(0.5)
            return os.getpid(), as_number(torch.rand(1, requires_grad=True).sum())

        def hang():
            Path("hangs").touch()
            re.match("(a+)+$", "a" * 100 + "!")
    """
    main = """
        import importlib, json, os, threading, time, psutil
        from concurrent.futures import ThreadPoolExecutor
        from functools import partial
        from nibble.rollout.play.workers.pool import WorkerPool

        def call(name):
            return getattr(importlib.import_module("mine"), name)()

        if __name__ == "__main__":
            pool = WorkerPool(partial(call, "load"), 1000, 8)
            results = list(ThreadPoolExecutor(4).map(pool.call, [partial(call, "work")] * 4))
            results += ThreadPoolExecutor(4).map(pool.call, [partial(call, "work")] * 4)
            sizes = sorted(psutil.Process(pid).memory_full_info().uss for pid in dict(results))
            threading.Thread(target=pool.call, args=[partial(call, "hang")]).start()
            while not os.path.exists("hangs"):
                time.sleep(0.05)
            children = [child.pid for child in psutil.Process().children(recursive=True)]
            print(json.dumps([results, sizes, children]), flush=True)
            os.kill(os.getpid(), 9)
    """
    Path("mine.py").write_text(dedent(code))
    Path("main.py").write_text(dedent(main))
    done = subprocess.run([sys.executable, "main.py"], capture_output=True, text=True, timeout=100)
    assert all(text in done.stderr for text in ("on import", "in a call", "in a program")), done.stderr
    results, sizes, children = json.loads(done.stdout)
    assert len({number for _, number in results}) == 8 and sizes[-2] < sizes[-1] / 4
    assert all(map(has_ended, children))


def test_a_worker_may_be_closed_by_several_threads_at_once(monkeypatch):
    """When a replica is closed in mid-call, the call's thread closes the worker too."""
    process, closed, close = Process(Imports(dict(os.environ))), [], Connection._close

    def close_slowly(connection):
        closed.append(connection)
        time.sleep(0.1)
        close(connection)

    monkeypatch.setattr(Connection, "_close", close_slowly)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(Process.close, [process] * 2))
    assert len(closed) == len(set(closed)) > 0 and not process.is_alive()
