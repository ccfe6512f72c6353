"""Running a function on each of several real ranks, over gloo."""

import multiprocessing
import multiprocessing.connection
import tempfile
from pathlib import Path

import torch

from nibble.trainer.parallel.layout import Peers

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.conftest", "tests.support.builders"])  # Imported once, not by every rank.


def on_ranks(ranks, function, *arguments, timeout=500):
    """`function(peers, *arguments)` for each rank. The first to fail ends them all."""
    with tempfile.TemporaryDirectory() as folder:
        peers = [Peers(rank, Path(folder, "meeting"), on_one_node=True) for rank in range(ranks)]
        processes = [_PROCESSES.Process(target=_run, args=(own, function, arguments)) for own in peers]
        try:
            for process in processes:
                process.start()
            running = {process.sentinel: process for process in processes}
            while running:
                ended = multiprocessing.connection.wait(running, timeout)
                assert ended, "the ranks hang"
                for process in map(running.pop, ended):
                    process.join()
                    assert process.exitcode == 0, (
                        f"rank {processes.index(process)} ended with status {process.exitcode}"
                    )
        finally:
            for process in processes:
                process.kill()
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(ranks)]


def _run(peers, function, arguments):
    torch.save(function(peers, *arguments), peers.meeting_file.with_name(str(peers.rank)))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
