"""Episodes and groups, on the real engine."""

import pytest
import torch
from transformers import AutoTokenizer

from nibble.core.errors import CheckFailed, InputError
from nibble.policy.settings import TARGETS
from nibble.rl.advantages import with_advantages
from nibble.rl.loop import dapo_update
from nibble.rollout.engines.interface import Reply
from nibble.rollout.fleet.worker import RolloutWorker
from nibble.rollout.play.episodes import Episode, EpisodeSeeds, Turn, mean_info
from nibble.rollout.play.groups import collect_groups, group_seeds
from nibble.rollout.settings import EnvSettings, GroupSettings, RolloutSettings
from nibble.trainer.settings import DapoUpdateSettings
from tests.support.builders import make_trainer, model_settings, tiny_glm
from tests.support.toy_envs import env_id


@pytest.fixture(scope="module")
def trainer():
    trainer = make_trainer(model_settings())
    trainer.load_canary(TARGETS)
    return trainer


def prompt_of(episode, turn):
    """A turn that continues the one before holds only what it added."""
    index = next(index for index, other in enumerate(episode.turns) if other is turn)
    before = episode.turns[index - 1]
    return (prompt_of(episode, before) + before.reply.ids if turn.parent is not None else ()) + turn.prompt


def make_worker(trainer, env=None, token_budget=None, **keys):
    env = env or EnvSettings(id=env_id("Echo"))
    worker = RolloutWorker(model_settings(), env, RolloutSettings(**keys), token_budget)
    worker.receive(trainer.describe_adapter("v1"), trainer.adapter_shards())
    return worker


@pytest.mark.parametrize(("history", "shown", "samples"), [(0, [0, 0, 0], 3), (1, [0, 1, 1], 2), ("all", [0, 1, 2], 1)])
def test_the_trainer_gets_the_ids_that_the_engine_saw_and_sampled(trainer, history, shown, samples):
    tokenizer = AutoTokenizer.from_pretrained(tiny_glm())
    episodes = make_worker(trainer, history=history, max_tokens=4).play(group_seeds(4, "test"), "v1")
    # Some replies are broken UTF-8, so tokenizing their text again would give other ids.
    assert any(tuple(tokenizer.encode(t.action)) != t.reply.ids for episode in episodes for t in episode.turns)
    for episode in episodes:
        for number, turn in enumerate(episode.turns):
            past = episode.turns[number - shown[number] : number]
            expected = [token for old in past for token in (*tokenizer.encode(old.observation), *old.reply.ids)]
            assert list(prompt_of(episode, turn)) == expected + tokenizer.encode(turn.observation)
        made = episode.samples()
        assert len(made) == samples
        assert [s.ids[at] for s in made for at in s.targets] == [token for t in episode.turns for token in t.reply.ids]
        sampled = torch.tensor([logprob for sample in made for logprob in sample.engine_logprobs])
        torch.testing.assert_close(trainer.logprobs(made), sampled, atol=1e-4, rtol=0)


def test_an_episode_ends_before_it_could_pass_the_token_budget(trainer):
    def play(token_budget):
        return make_worker(trainer, None, token_budget, history="all", max_tokens=4).play([EpisodeSeeds(0, 0)], "v1")[0]

    whole = play(None)
    first, _, third = (len(prompt_of(whole, turn)) + 4 for turn in whole.turns)
    assert play(third) == whole
    assert sum(len(turn.prompt + turn.reply.ids) for turn in whole.turns) == len(whole.samples()[0].ids)
    cut = play(third - 1)
    assert [turn.reply.ids for turn in cut.turns] == [turn.reply.ids for turn in whole.turns[:2]]
    assert cut.info["turns"] == 2 and cut.stop_reason == "token_budget" and whole.stop_reason != "token_budget"
    with pytest.raises(InputError, match=r"passes trainer\.token_budget by 1"):
        play(first - 1)


def test_a_group_shares_its_start_and_the_same_seed_gives_the_same_step(trainer):
    worker, settings = make_worker(trainer, max_tokens=2), GroupSettings(groups=3, group_size=4)

    def collect(seed, step):
        return collect_groups(lambda seeds: worker.play(seeds, "v1"), settings, seed, step)

    first = collect(0, 1)
    assert first != collect(0, 2) != collect(1, 2)
    assert first == collect(0, 1)
    assert len({group.episodes[0].seeds.env for group in first.kept}) == 3
    for group in first.kept:
        assert len({tuple(turn.observation for turn in episode.turns) for episode in group.episodes}) == 1
        assert len({episode.turns[0].reply.ids for episode in group.episodes}) > 1
    assert first.kept[0].episodes[0].info == {"turns": 3, "is_success": 1}


def scripted(*rounds):
    """Plays one-turn episodes with the given rewards, a list for each round."""
    rounds = iter(rounds)

    def play(seeds):
        turns = [Turn("", (1,), Reply((2, 3), (-1.0, -2.0), False), "", reward) for reward in next(rounds)]
        return [Episode(own, (turn,), {"x": 2 * turn.reward}) for own, turn in zip(seeds, turns, strict=True)]

    return play


def test_constant_groups_are_replaced_and_still_counted_in_the_metrics():
    collected = collect_groups(scripted([5, 5, 0, 2], [1, 1], [4, 6]), GroupSettings(groups=2, group_size=2), 0, 1)
    assert [group.rewards for group in collected.kept] == [[0, 2], [4, 6]]
    assert len({episode.seeds.sampling for group in collected.drawn for episode in group.episodes}) == 8
    assert collected.metrics() == {
        "rollout/raw_reward": 3.0,
        "rollout/reward_error": pytest.approx(2 / 3**0.5),  # The groups' means are 5, 1, 1 and 5.
        "rollout/reward_min": 0,
        "rollout/reward_max": 6,
        "rollout/drawn_groups": 4,
        "rollout/overlong_penalty": 0,
        "rollout/log_probs": -1.5,
        "rollout/response_len/mean": 2.0,
        "rollout/truncated_ratio": 0.0,
        "rollout/branches": 1,
        "rollout/over_budget_ratio": 0,
        "rollout/capped_ratio": 0,
        "rollout/dropped_ratio": 0,
        "rollout/constant_groups": 0.5,
        "rollout/identical_groups": 1.0,
        "rollout/kept_groups": 2,
        "rollout/version_lag": 0,
        "env/x": 6.0,
    }
    expected = [-(0.5**0.5), 0.5**0.5] * 2
    assert [sample.advantage for sample in with_advantages(collected.kept)] == pytest.approx(expected, rel=1e-5)


def test_drawing_ends_after_max_rounds_and_can_be_turned_off():
    settings = GroupSettings(groups=2, group_size=2, max_rounds=2)
    assert len(collect_groups(scripted([5, 5, 0, 2], [1, 1]), settings, 0, 1).kept) == 1
    settings = GroupSettings(groups=2, group_size=2, dynamic_sampling=False)
    assert len(collect_groups(scripted([5, 5, 0, 2]), settings, 0, 1).kept) == 2


@pytest.mark.parametrize(("max_tokens", "ending"), [(1, ""), (5, "<eos>")])
def test_a_teachers_reply_is_what_the_engine_could_have_sampled(trainer, max_tokens, ending):
    tokenizer = AutoTokenizer.from_pretrained(tiny_glm())
    (episode,) = make_worker(trainer, max_tokens=max_tokens).demonstrate([EpisodeSeeds(3, 0)])
    for turn in episode.turns:
        assert tokenizer.decode(turn.reply.ids) == turn.observation.split()[1] + ending


def test_a_flag_given_only_on_success_is_false_elsewhere():
    infos = [{"won": True, "is_success": 1.0, "time": 7.0}, {}, {}, {"time": 9.0}]
    episodes = [Episode(EpisodeSeeds(0, 0), (), info) for info in infos]
    assert mean_info(episodes) == {"won": 0.25, "is_success": 0.25, "time": 8.0}


def test_the_old_gym_interface_is_explained(trainer):
    worker = make_worker(trainer, EnvSettings(id=env_id("OldGym")), max_tokens=1)
    with pytest.raises(InputError, match=r"step\(\) returned .* terminated, truncated"):
        worker.play([EpisodeSeeds(0, 0)], "v1")


def test_rewards_that_are_never_finite_stop_the_run(trainer):
    worker = make_worker(trainer, EnvSettings(id=env_id("Echo"), args={"reward": "nan"}), max_tokens=1)
    with pytest.raises(CheckFailed, match="is nan"):
        collect_groups(lambda seeds: worker.play(seeds, "v1"), GroupSettings(groups=1, group_size=2), 0, 1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (EnvSettings(id="nibble/Luigi-v0"), "Luigi"),
        (EnvSettings(id=env_id("Absent")), "no subclass of gymnasium.Env named Absent"),
        (EnvSettings(id="absent.py:Env"), "absent.py, which is not a file"),
        (EnvSettings(id=env_id("Echo"), args={"colour": 1}), "colour"),
    ],
)
def test_a_wrong_environment_is_refused(trainer, env, message):
    with pytest.raises(InputError, match=message):
        make_worker(trainer, env)


@pytest.mark.parametrize("history", [0, 1, "all"])
def test_the_routes_of_all_turns_line_up_with_the_trainers_tokens(trainer, history):
    """In fp32 the two sides choose alike, so a route that had slipped by a token would show as a disagreement."""
    episodes = make_worker(trainer, history=history, max_tokens=4, routing_replay=True).play(group_seeds(4, 0), "v1")
    samples = [sample for episode in episodes for sample in episode.samples()]
    metrics = dapo_update(trainer, samples, DapoUpdateSettings(lr=0), 1.0, 1)
    assert metrics["train/routing_disagreement"] == 0 and metrics["train/train_rollout_logprob_abs_diff"] < 1e-4


def test_a_reply_ends_with_its_first_stop_string_and_is_trained_as_it_was_sampled(trainer):
    """The strings are rare enough that some replies need several pieces, and some reach the limit."""
    stop, keys = ("q", "7"), dict(history="all", max_tokens=150, top_p=0.9, routing_replay=True)
    episodes = make_worker(trainer, stop=stop, **keys).play(group_seeds(4, 0), "v1")
    turns = [turn for episode in episodes for turn in episode.turns]
    stopped = [turn for turn in turns if any(text in turn.action for text in stop)]
    assert all(turn.action[-1] in stop and not {*stop} & {*turn.action[:-1]} for turn in stopped)
    assert not any(turn.reply.truncated for turn in stopped) and max(len(turn.reply.ids) for turn in stopped) > 64
    tokenizer = AutoTokenizer.from_pretrained(tiny_glm())
    assert all(turn.action[-1] in tokenizer.decode(turn.reply.ids[-1]) for turn in stopped)

    samples = [sample for episode in episodes for sample in episode.samples()]
    metrics = dapo_update(trainer, samples, DapoUpdateSettings(lr=0), 1.0, 1)
    assert metrics["train/routing_disagreement"] == 0 and metrics["train/train_rollout_logprob_abs_diff"] < 1e-4
