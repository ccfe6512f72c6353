"""A private cluster, when a signal reaches more than the driver, or kills it."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.commands import Command, is_alive

DRIVER = """
import signal, subprocess, time, ray
from nibble.rl.cluster.connection import ray_cluster

class Actor:
    def ends_a_child(self):
        child = subprocess.Popen(["sleep", "20"])
        child.terminate()
        return child.wait() == -signal.SIGTERM

received = []
signal.signal(signal.SIGTERM, lambda *_: received.append(1))
with ray_cluster():
    actors = [ray.remote(num_cpus=0, max_concurrency=threads)(Actor).remote() for threads in (1, 4)]
    for count in range(4):
        while len(received) < count:
            time.sleep(0.1)
        time.sleep(1)
        print(count, *ray.get([actor.ends_a_child.remote() for actor in actors]), flush=True)
"""


@pytest.mark.slow
def test_it_outlives_a_sigterm_to_the_group_or_to_every_process_but_not_its_driver():
    command = Command("-c", DRIVER, program=[sys.executable])

    def answers(count):
        return command.wait_until(lambda: f"{count} True True" in command.stdout, timeout=60)

    try:
        assert answers(0), command.stderr
        os.killpg(command.process.pid, signal.SIGTERM)
        assert answers(1), command.stderr
        for process in (*command.descendants, command.process):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert answers(2), command.stderr
        command.process.kill()
        deadline = time.monotonic() + 15
        while any(map(is_alive, command.descendants)) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert len(command.descendants) > 4 and not list(filter(is_alive, command.descendants))
    finally:
        command.kill()
