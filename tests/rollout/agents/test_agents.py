"""Agents in worker processes: their rewards, their failures, and nibble's limits."""

import json
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch

from nibble.core.errors import InputError
from nibble.policy.settings import TARGETS
from nibble.rollout.engines.interface import EngineDown
from nibble.rollout.fleet.worker import RolloutWorker
from nibble.rollout.play.agents.runner import AgentRunner
from nibble.rollout.play.charges import charged
from nibble.rollout.play.episodes import EpisodeSeeds
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.rollout.agents.scripted import Scripted, calling, sampled_ids, trained_ids
from tests.support.builders import make_trainer, model_settings

pytest_plugins = ["tests.support.without_ray"]

DEEDS = ["answer", "raise", "hang", "nan", "nothing", "talk for ever", "text", "branch"]


def env_of(folder, agent="as_the_task_says", timeout=600, **args):
    (data := folder / "tasks.jsonl").write_text("".join(json.dumps({"does": deed}) + "\n" for deed in DEEDS))
    return EnvSettings(agent=f"tests.rollout.agents.clients:{agent}", args={"data": str(data), **args}, timeout=timeout)


def seeds_for(*deeds):
    return [EpisodeSeeds(DEEDS.index(deed), number) for number, deed in enumerate(deeds)]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    policy = Scripted(folder, script=lambda prompt: "Fine.")
    settings, env = RolloutSettings(max_tokens=16), env_of(folder, timeout=4, pay=2.0)
    with closing(AgentRunner(env, policy.template, settings, 200, {})) as runner:
        yield runner, policy


def test_each_way_in_which_an_agent_ends_is_told_apart_and_none_pays(played):
    runner, policy = played
    deeds = "answer", "raise", "hang", "nan", "nothing", "talk for ever"
    episodes = charged(runner.play(seeds_for(*deeds), policy))
    reasons = ["terminated", "raised", "hung", "non_finite_reward", "raised", "token_budget"]
    assert [episode.stop_reason for episode in episodes] == reasons
    assert [episode.reward for episode in episodes] == [2, 0, 0, 0, 0, 0]
    assert [episode.task for episode in episodes] == [{"does": deed} for deed in deeds]
    answered, raised, _, _, silent, cut = episodes
    assert "the agent broke" in raised.failure.cause and len(raised.turns) == 1
    assert "base_url" in silent.failure.cause and not silent.turns
    assert len(cut.turns) > 2 and cut.branches == answered.branches == 1 and len(cut.samples()[0].ids) <= 200


def test_async_agents_share_a_process_and_a_batch(played):
    runner, policy = played
    policy.batches.clear()
    episodes = runner.play(seeds_for(*["answer"] * 6), policy)
    assert len({episode.info["process"] for episode in episodes}) == 1 and sum(policy.batches) == 6 > len(
        policy.batches
    )


def test_a_result_that_is_no_reward_stops_the_run(played):
    runner, policy = played
    with pytest.raises(InputError, match=r"as_the_task_says .* returned 'good'"):
        runner.play(seeds_for("text", "talk for ever"), policy)


def test_an_engine_that_fails_is_no_fault_of_the_agents(played):
    def down(requests):
        raise EngineDown("it died")

    with pytest.raises(EngineDown, match="it died"):
        played[0].play(seeds_for("answer", "talk for ever"), down)


@pytest.mark.slow
def test_a_slow_engine_times_out_neither_the_agent_nor_its_client(tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")  # Nor does a proxy get the request.
    policy = Scripted(tmp_path, script=lambda prompt: time.sleep(5) or "Fine.")
    with closing(AgentRunner(env_of(tmp_path, "patient", 4), policy.template, RolloutSettings(), 400, {})) as runner:
        (episode,) = runner.play(seeds_for("answer"), policy)
    assert episode.failure is None and episode.reward == 1


def test_an_agent_that_mixes_up_its_episodes_keys_stops_the_run(tmp_path):
    policy = Scripted(tmp_path, script=lambda prompt: calling((6, 7)))
    env = env_of(tmp_path, "with_a_global_key")
    with closing(AgentRunner(env, policy.template, RolloutSettings(), 4096, {})) as runner:
        (alone,) = runner.play(seeds_for("answer"), policy)
        assert alone.branches == 1 and [tool["function"]["name"] for tool in alone.tools] == ["times"]
        with pytest.raises(InputError, match="under another's key"):
            runner.play(seeds_for(*["answer"] * 4), policy)


def test_branches_and_stop_strings_keep_the_engines_log_probabilities_and_routes(tmp_path):
    trainer = make_trainer(model_settings())
    trainer.load_canary(TARGETS)
    settings = RolloutSettings(max_tokens=12, routing_replay=True)
    with ExitStack() as stack:
        worker = stack.enter_context(closing(RolloutWorker(model_settings(), env_of(tmp_path), settings, 400)))
        worker.receive(trainer.describe_adapter("v1"), trainer.adapter_shards())
        episodes = worker.play(seeds_for(*["branch"] * 4), "v1")
    assert any(len(turn.reply.ids) < 12 and not turn.reply.truncated for one in episodes for turn in one.turns[1:3])
    for episode in episodes:
        samples = episode.samples()
        assert episode.branches == len(samples) == 3 and trained_ids(samples) == sampled_ids(episode.turns)
        assert len({len(sample.routes) / (len(sample.ids) - 1) for sample in samples}) == 1
        sampled = torch.tensor([logprob for sample in samples for logprob in sample.engine_logprobs])
        torch.testing.assert_close(trainer.logprobs(samples), sampled, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("{agent: 'agent.py:solve', args: {data: t.jsonl}}", "task, base_url and api_key"),
        ("{agent: 'agent.py:good', args: {data: t.jsonl, reward: x}}", "unexpected keyword argument 'reward'"),
        ("{agent: 'agent.py:good'}", "env.args.data"),
        ("{agent: 'agent.py:good', args: {data: absent.jsonl}}", "absent.jsonl"),
        ("{agent: 'absent.py:good', args: {data: t.jsonl}}", "absent.py"),
        ("{agent: 'agent.py:good', id: nibble/Mario-v0}", "remove env.id or env.agent"),
    ],
)
def test_a_wrong_agent_is_refused_before_any_model_loads(task, env, message):
    Path("agent.py").write_text("def solve(task): ...\ndef good(task, base_url, api_key): ...\n")
    Path("t.jsonl").write_text('{"question": "?"}\n')
    assert message in task.train(f"env={env}", "sft=null", "eval={}", status=2).stderr and not task.started


def test_sft_with_no_data_is_refused_for_an_agent_before_any_model_loads(task):
    refusal = task.train("env={agent: 'agent.py:solve'}", "sft={steps: 1}", status=2).stderr
    assert "no teacher" in refusal and not task.started
