"""The real loop and trainer against one real bf16 SGLang server, with faults put in front of it."""

import threading
import time
from contextlib import closing

import psutil
import pytest
from safetensors.torch import load, save

from nibble.core.errors import CheckFailed, InputError
from nibble.policy.settings import TARGETS
from nibble.rl.loop import sft_update
from nibble.rollout.engines.interface import Aborted, EngineDown, Request, Sampling
from nibble.rollout.engines.sglang.client import Keys
from nibble.rollout.play.groups import collect_groups, group_seeds
from nibble.rollout.settings import EnvSettings, GroupSettings, RolloutSettings
from tests.support.builders import make_trainer, model_settings, whole
from tests.support.engines import sync_faults as faults
from tests.support.engines.sglang_servers import Proxy, processes_of, servers_under, users_server
from tests.support.engines.sync_faults import episodes_played_with, inject
from tests.support.local import LocalTrainer, local_rollouts, local_run
from tests.support.models.oracle import random_ids
from tests.support.toy_envs import env_id

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return model_settings(dtype="bf16", device="cpu", lora={"rank": 8, "alpha": 16})


@pytest.fixture(scope="module")
def large():
    """Its adapter is large enough for a leak of it to show in the server's memory."""
    return model_settings(dtype="bf16", device="cpu", lora={"rank": 128, "alpha": 16})


@pytest.fixture(scope="module")
def served(large):
    with users_server(large) as pair:
        yield pair


@pytest.fixture
def trainer(model):
    return LocalTrainer(make_trainer(model))


@pytest.fixture
def proxy(served):
    with closing(Proxy(served[0].url)) as made:
        yield made


@pytest.fixture
def attach(model, served, proxy, tmp_path):
    (tmp_path / "adapters").mkdir()

    def attached(env=None, keys=None, model=model, sglang=None, run_id="one-run", **rollout):
        options = {"urls": [proxy.url], "adapter_dir": str(tmp_path / "adapters"), **(sglang or {})}
        settings = RolloutSettings(**{"engine": "sglang", "max_tokens": 2, "sglang": options, **rollout})
        return local_rollouts(model, settings, keys or served[0].keys, env, run_id=run_id)

    return attached


def run_of(trainer, rollouts, run_dir):
    return local_run(trainer, rollouts, run_dir, "dapo={steps: 3, groups: 1, group_size: 4, lr: 1.0e-5}")


def adapters_on(served):
    return [card["id"] for card in served[1].call("/v1/models")["data"][1:]]


def test_an_honest_bf16_engine_passes_the_canaries_a_cold_start_and_small_steps(attach, trainer, served, tmp_path):
    with attach() as rollouts, run_of(trainer, rollouts, tmp_path / "run") as (folder, train):
        assert rollouts.workers[0].engine.is_bf16
        rollouts.prove_targets(trainer, TARGETS)
        trainer.load_first_adapter()
        train()
        assert [row["train/train_rollout_logprob_abs_diff"] < 0.05 for row in folder.rows] == [True] * 3
    assert adapters_on(served) == [] and not any((tmp_path / "adapters").iterdir())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (faults.load_not_done, "acknowledged adapter dapo-2, but does not hold it"),
        (faults.load_not_done_but_listed, "never been loaded"),
        (faults.old_folder_loaded, "acknowledged adapter dapo-2, but loaded it from .*dapo-1"),
        *((fault, f"adapter dapo-2.*{cause}") for fault, cause in faults.WRONG_TENSORS.items()),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_sync_stops_the_run_before_an_episode_is_played(attach, trainer, proxy, tmp_path, fault, cause):
    """From a cold start at this learning rate, the whole adapter's effect is far below bf16's noise."""
    inject(proxy, fault, at="dapo-2")
    with attach() as rollouts, run_of(trainer, rollouts, tmp_path / "run") as (folder, train):
        with pytest.raises(CheckFailed, match=f"^SGLang engine 0: .*{cause}") as raised:
            train()
        proxy.fault = lambda path, body, forward: forward(body)
    assert not isinstance(raised.value, EngineDown)
    assert [row["step"] for row in folder.rows] == [1]
    assert episodes_played_with(proxy, "dapo-1") and not episodes_played_with(proxy, "dapo-2")


@pytest.mark.parametrize(
    ("fault", "where"),
    [(faults.experts_dropped, "gate_proj in experts"), (faults.half_scale, "q_a_proj in attention")],
)
def test_without_the_plugin_the_canaries_show_what_is_always_wrong(attach, trainer, proxy, fault, where):
    inject(proxy, fault, has_plugin=False)
    with attach() as rollouts, pytest.raises(CheckFailed, match=f"engine 0: .*does not apply LoRA to {where}"):
        rollouts.prove_targets(trainer, ("attention", "experts"))


@pytest.mark.parametrize("fault", [faults.experts_dropped, faults.zeros_loaded])
def test_without_the_plugin_it_says_so_once_and_compares_scores_at_each_sync(attach, trainer, proxy, fault, caplog):
    for step in range(40):  # At the rate of the demo's SFT.
        sft_update(trainer, [whole(random_ids(16, step % 4))], 5e-3)
    inject(proxy, fault, at="v3", has_plugin=False)
    with attach() as rollouts:
        rollouts.publish(trainer, "v1")
        rollouts.publish(trainer, "v2")
        with pytest.raises(CheckFailed, match=r"with adapter v3.* allows 0.3.*\n +1. your server"):
            rollouts.publish(trainer, "v3")
    assert caplog.text.count("lacks nibble's plugin") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, tensor: (name, tensor[..., :4].clone() if "o_proj" in name else tensor), r"o_proj.* is \(8, 4\)"),
        (lambda name, tensor: (name.replace("experts.up_proj", "experts.base_layer"), tensor), "up_proj.* is missing"),
    ],
)
def test_a_wrong_shape_or_name_never_reaches_the_server(attach, trainer, proxy, change, message):
    shards = [save(dict(change(*item) for item in load(one).items())) for one in trainer.adapter_shards()]
    with attach() as rollouts, pytest.raises(CheckFailed, match=message):
        rollouts.workers[0].engine.load_adapter("wrong", shards)
    assert "/load_lora_adapter" not in dict(proxy.seen)


def test_fifty_syncs_leave_nothing_behind(attach, large, served, proxy, tmp_path):
    def memory():
        """Without mapped files, whose share depends on what other processes map."""
        return sum(size.rss - size.shared for size in (process.memory_info() for process in processes))

    def on_disk():
        return sum(path.stat().st_size for path in (tmp_path / "adapters").rglob("*") if path.is_file())

    def count_after_a_load(path, body, forward):
        result = forward(body)
        if path == "/load_lora_adapter":
            held.append(len(result[1]["loaded_adapters"]))
        return result

    held, sizes, proxy.fault = [], [], count_after_a_load
    trainer, processes = LocalTrainer(make_trainer(large)), processes_of(servers_under(psutil.Process())[0])
    with attach(model=large) as rollouts:
        for step in range(80):
            sft_update(trainer, [whole(random_ids(8, step))], 1e-3)
            rollouts.publish(trainer, f"step-{step}")
            rollouts.play(group_seeds(1, step))
            if step in (29, 79):  # The server's heap takes some thirty syncs to reach its size.
                sizes.append((memory(), on_disk()))
        assert len(adapters_on(served)) == 1
        mapped = {one.path for process in processes for one in process.memory_maps() if "nibble-adapters" in one.path}
        assert all("step-79" in path for path in mapped)  # A deleted file takes its space for as long as it is mapped.
    (memory_before, disk_before), (memory_after, disk_after) = sizes
    assert max(held) == 2 and disk_after == disk_before > 0
    assert memory_after - memory_before < 10 * disk_before  # Holding every version would take 50 times.


def test_drawing_ahead_changes_nothing_but_the_time(attach, trainer, proxy):
    """Short groups end first, and constant ones must be replaced."""
    settings = GroupSettings(groups=3, group_size=3, draw_ahead=6)
    with attach(EnvSettings(id=env_id("Uneven"))) as rollouts:
        rollouts.publish(trainer, "v1")
        ahead = rollouts.collect(settings, 0, 1)
        requests = len(episodes_played_with(proxy, "v1"))
        time.sleep(0.3)
        assert len(episodes_played_with(proxy, "v1")) == requests  # Nothing is still playing.
        plain = collect_groups(rollouts.play, settings, 0, 1)
    assert requests > len(episodes_played_with(proxy, "v1")) - requests
    for one, other in ((ahead.kept, plain.kept), (ahead.drawn, plain.drawn)):
        assert [group.episodes[0].seeds for group in one] == [group.episodes[0].seeds for group in other]
    assert len(ahead.drawn) > len(ahead.kept) and {len(group.episodes[0].turns) for group in ahead.kept} == {1, 3}


@pytest.mark.parametrize("concurrency", [3, 12])
def test_episodes_are_in_flight_together_up_to_the_bound(attach, trainer, proxy, concurrency):
    now, most, together = set(), [], threading.Barrier(concurrency, timeout=30)

    def meet(path, body, forward):
        now.add(body["rid"])
        most.append(len(now))
        together.wait()  # Fewer at once would never get past this.
        result = forward(body)
        now.remove(body["rid"])
        return result

    with attach(sglang={"concurrency": concurrency}) as rollouts:
        rollouts.publish(trainer, "v1")
        honest, proxy.fault = proxy.fault, meet
        assert len(rollouts.play(group_seeds(12, 0))) == 12
        proxy.fault = honest
    assert max(most) == concurrency
    assert len({body["sampling_params"]["sampling_seed"] for body in episodes_played_with(proxy, "v1")}) == 36


def test_an_abort_ends_a_long_reply_on_the_server_and_gives_none_of_it(attach, proxy):
    def abort_soon():
        while "/generate" not in dict(proxy.seen):
            time.sleep(0.01)
        time.sleep(0.2)
        engine.abort()

    def note(path, body, forward):
        answers[path] = forward(body)
        return answers[path]

    answers, proxy.fault = {}, note
    with attach() as rollouts, pytest.raises(Aborted):
        engine = rollouts.workers[0].engine
        threading.Thread(target=abort_soon).start()
        engine.generate([Request((5, 6, 7), 0)], Sampling(0.01, 4000, frozenset({1})), None)
    assert answers["/generate"][1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_reply_that_someone_else_aborts_is_asked_for_again(attach, proxy, served):
    def abort_the_first(path, body, forward):
        if path == "/generate" and not reasons:
            threading.Timer(0.1, served[1].call, ("/abort_request", {"abort_all": True})).start()
        result = forward(body)
        if path == "/generate":
            reasons.append(result[1]["meta_info"]["finish_reason"]["type"])
        return result

    reasons, proxy.fault = [], abort_the_first
    with attach() as rollouts:
        (reply,) = rollouts.workers[0].engine.generate(
            [Request((5, 6, 7), 0)], Sampling(0.01, 150, frozenset({1})), None
        )
    assert reasons == ["abort", "length"] and len(reply.ids) == 150


def test_a_hung_server_times_out_and_with_none_left_the_run_saves_and_stops(attach, trainer, proxy, tmp_path):
    def freeze_in_step_3(path, body, forward):
        if episodes_played_with(proxy, "dapo-2"):
            for process in processes:
                process.suspend()
        return forward(body)

    processes = processes_of(servers_under(psutil.Process())[0])
    options = {"timeout": 3, "start_timeout": 0.1}
    try:
        with (
            attach(sglang=options, restarts=0) as rollouts,
            run_of(trainer, rollouts, tmp_path / "run") as (folder, go),
        ):
            proxy.fault = freeze_in_step_3
            with pytest.raises(EngineDown, match=r"(?s)no engine is left.*no answer in 3 s"):
                go()
    finally:
        proxy.fault = lambda path, body, forward: forward(body)
        for process in processes:
            process.resume()
    assert folder.checkpoint.folder.name == "dapo-000002" and len(folder.rows) == 2


def test_a_launched_server_that_hangs_or_dies_between_steps_is_replaced(model, trainer):
    def newest():
        return servers_under(psutil.Process())[-1]

    with local_rollouts(model, RolloutSettings(engine="sglang", max_tokens=2)) as rollouts:
        rollouts.publish(trainer, "v1")
        rollouts.workers[0].engine._client.timeout = 1
        for process in (hung := processes_of(newest())):
            process.suspend()
        assert len(rollouts.play(group_seeds(2, 0))) == 2
        assert not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in hung)
        supervisor = newest().parent()
        newest().kill()
        supervisor.wait(30)  # It has now deleted the adapters' folder.
        rollouts.publish(trainer, "v2")
        assert len(rollouts.play(group_seeds(2, 0))) == 2


def test_what_a_killed_actor_left_on_the_users_server_goes_when_the_next_starts(attach, trainer, served, tmp_path):
    with attach() as killed:
        killed.publish(trainer, "v1")
        assert len(adapters_on(served)) == 1
        with attach(run_id="another"):
            assert len(adapters_on(served)) == 1 and len(list((tmp_path / "adapters").iterdir())) == 2
        with attach():
            assert adapters_on(served) == [] and len(list((tmp_path / "adapters").iterdir())) == 1


def test_the_users_server_must_have_the_keys_and_flags_that_the_recipe_needs(attach, served):
    def refusal(**changes):
        with pytest.raises(InputError) as raised, attach(**changes) as rollouts:
            rollouts.workers[0].engine.release_cache()
        assert served[0].keys.api not in str(raised.value)
        return str(raised.value)

    assert "NIBBLE_SGLANG_API_KEY" in refusal(keys=Keys())
    assert "NIBBLE_SGLANG_ADMIN_KEY" in refusal(keys=Keys(served[0].keys.api, "wrong"))
    assert "with --enable-return-routed-experts" in refusal(routing_replay=True)
    other = model_settings(device="cpu", lora={"rank": 256, "experts": "shared_outer"})
    assert "with --max-lora-rank 256 or more, and with --experts-shared-outer-loras" in refusal(model=other)


def test_an_id_outside_the_vocabulary_is_refused(attach):
    with attach() as rollouts, pytest.raises(InputError, match="outside the base's vocabulary"):
        rollouts.workers[0].engine.score((1, 448), None)
