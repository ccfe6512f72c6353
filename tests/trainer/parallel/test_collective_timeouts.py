"""Ranks wait long for storage, and not for anything else. Two real ranks, with the short timeout cut to seconds."""

import time

import pytest
import torch.distributed as dist

from nibble.trainer import trainer as trainer_module
from nibble.trainer.parallel import process_group
from tests.support.builders import make_trainer, model_settings
from tests.support.training.ranks import on_ranks

SECONDS = 8


def slowed(function):
    def call(*args, **kwargs):
        time.sleep(SECONDS + 2)
        return function(*args, **kwargs)

    return call


def load_and_save_slowly_then_hang(peers, folder):
    process_group.COMPUTE_MINUTES["gloo"] = SECONDS / 60
    if peers.rank == 0:
        trainer_module.load_model = slowed(trainer_module.load_model)
        trainer_module.write_adapter = slowed(trainer_module.write_adapter)
    trainer = make_trainer(model_settings(), peers=peers, ranks=2)
    trainer.save(folder)

    store = dist.FileStore(str(folder / "done"))
    if peers.rank == 0:
        store.wait(["gave up"])
    else:
        with pytest.raises(RuntimeError, match=f"Timed out waiting {SECONDS}000ms"):
            trainer.adapter_norms()
        store.set("gave up", "")
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_slow_load_and_a_slow_save_are_waited_for_and_a_hung_rank_is_not(tmp_path):
    on_ranks(2, load_and_save_slowly_then_hang, tmp_path, timeout=200)
    assert (tmp_path / "optimizer.safetensors").exists()
