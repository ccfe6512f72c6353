"""What a loss changes about the samples: the scale of advantages, credit for each turn, and replies left out."""

from dataclasses import replace

import pytest

from nibble.core.user.failures import Failure
from nibble.rl.advantages import advantages, truncated_share, turn_advantages, with_advantages
from nibble.rollout.engines.interface import Reply
from nibble.rollout.play.episodes import Episode, EpisodeSeeds, Turn
from nibble.rollout.play.groups import Group


def episode(reward, *cut):
    """A turn of two sampled tokens for each of `cut`, each going on from the last."""
    replies = [Reply((7, 8), (-1.0, -2.0), truncated) for truncated in cut]
    turns = [Turn("", (5,), reply, "", reward / len(cut), at - 1 if at else None) for at, reply in enumerate(replies)]
    return Episode(EpisodeSeeds(0, 0), tuple(turns), {})


GROUPS = [Group((episode(6, False), episode(0, True), episode(3, True, False))), Group((episode(1, False),) * 2)]


def test_unscaled_advantages_are_in_the_rewards_units_and_each_episode_has_a_number():
    samples = with_advantages(GROUPS, scaled=False)
    assert [(one.episode, one.advantage) for one in samples] == [(0, 3), (1, -3), (2, 0), (3, 0), (4, 0)]


def test_a_reply_that_was_cut_off_is_only_context_but_its_reward_still_counts():
    first, second, *_ = samples = with_advantages(GROUPS, mask_truncated=True)
    assert len(samples) == 4 and first.advantage == pytest.approx(1, rel=1e-5)
    assert (second.ids, second.targets, second.engine_logprobs) == ((5, 7, 8, 5, 7, 8), (4, 5), (-1.0, -2.0))
    assert truncated_share(GROUPS) == 2 / 6


def paid(*rewards, **fields):
    played = episode(0, *[False] * len(rewards))
    turns = tuple(replace(turn, reward=reward) for turn, reward in zip(played.turns, rewards, strict=True))
    return replace(played, turns=turns, **fields)


def test_each_turns_tokens_get_its_discounted_return_against_the_groups():
    group = Group((paid(4, 0, 8), paid(0, 2)))  # Returns of 6, 4, 8 and of 1, 2, with 2 standing in after the end.
    first, second = with_advantages([group], scaled=False, discount=0.5)
    assert first.advantage == (2.5, 2.5, 1, 1, 3, 3) and second.advantage == (-2.5, -2.5, -1, -1)
    spread = ((12.5 + 2 + 18) / 3) ** 0.5
    assert turn_advantages(group, 0.5)[1] == pytest.approx([-2.5 / spread, -1 / spread])


def test_a_turn_is_not_credited_with_what_came_before_it():
    assert turn_advantages(Group((paid(9, 1), paid(0, 1))), 1.0, scaled=False) == [[4.5, 0], [-4.5, 0]]


def test_undiscounted_credit_for_a_final_reward_is_the_episodes_advantage():
    group = Group((paid(0, 0, 1), paid(0.3), paid(0, 1, penalty=0.5), paid(0, 0, 0, 0, assigned=-2)))
    for turns, plain in zip(turn_advantages(group, 1.0), advantages([1, 0.3, 0.5, -2]), strict=True):
        assert turns == pytest.approx([plain] * len(turns))


def test_a_constant_group_stays_constant_however_its_rewards_were_timed():
    assert turn_advantages(Group((paid(1, 0), paid(0, 1, penalty=0.1))), 0.5) == [[0, 0], [0, 0]]


def test_failing_just_before_a_cost_is_due_does_not_pay():
    failed = paid(-50, 0).failed(Failure("exception", ""))
    group = Group.of([failed, paid(0, 0, -10), paid(0, 0, -20)])
    assert turn_advantages(group, 0.9)[0][1] < 0


@pytest.mark.parametrize("stop_reason", ["token_budget", "exception"])
def test_stalling_until_a_limit_or_a_failure_is_no_better_than_a_prompt_wrong_answer(stop_reason):
    stalled = paid(
        *[0] * 12, stop_reason=stop_reason, failure=Failure("exception", "") if stop_reason == "exception" else None
    )
    stalling, wrong, *_ = turn_advantages(Group.of([stalled, paid(0, -1), paid(0, -1), paid(0, 1)]), 0.9)
    assert stalling[0] <= wrong[0] and max(stalling) < 0


def test_a_failure_reward_above_what_was_earned_is_no_bonus_for_the_turn_that_failed():
    failed = paid(*[-1] * 9).failed(Failure("exception", ""))
    failing, *_ = turn_advantages(Group.of([failed, paid(-1, -1), paid(*[-1] * 10)], -5), 0.9, scaled=False)
    assert failing[-1] == pytest.approx(0.3)  # As the quick one's last return, -1, against -1.9 for the slow one.
