"""Lines of metrics for simulated runs, with the noise of real episodes."""

import numpy as np

from nibble.rl.recipe.schema import GuardSettings
from nibble.rl.watch import guard

GAP = "train/train_rollout_logprob_abs_diff"

SHAPES = {
    "flat": lambda step: 0.5,
    "low plateau": lambda step: 0.15,
    "rise to a plateau": lambda step: min(0.05 + step / 40, 0.75),
    "slow rise": lambda step: 0.2 + step / 1000,
    "high plateau": lambda step: min(0.14 + 0.8 * step, 0.95),
    "wandering": lambda step: 0.7 + 0.05 * np.sin(step / 15),
}
REWARDS = {
    "bool": lambda wins, random: wins * 1.0,
    "signed": lambda wins, random: wins * 2.0 - 1,
    "partial credit": lambda wins, random: np.where(wins, 1.5, random.uniform(0, 0.8, wins.shape)),
    "cost": lambda wins, random: wins * 10.0 - 12 + random.normal(size=wins.shape),
    "rare fine": lambda wins, random: wins - 20.0 * (random.random(wins.shape) < 0.002),
}


def step_line(random, success, groups=4, size=16, reward="bool", rounds=10):
    """With DAPO's defaults. Tasks differ in how hard they are, so a group's episodes are alike."""
    rewards = np.empty((0, size))
    for _ in range(rounds):
        if missing := groups - np.count_nonzero(np.ptp(rewards, axis=1)):
            chances = random.beta(2 * success + 1e-9, 2 * (1 - success) + 1e-9, (missing, 1))
            rewards = np.vstack([rewards, REWARDS[reward](random.random((missing, size)) < chances, random)])
    line = {"rollout/raw_reward": rewards.mean(), "rollout/reward_min": rewards.min()}
    line |= {"rollout/reward_max": rewards.max(), "rollout/constant_groups": (np.ptp(rewards, axis=1) == 0).mean()}
    line["rollout/drawn_groups"] = len(rewards)
    if len(rewards) > 1:
        line["rollout/reward_error"] = rewards.mean(axis=1).std(ddof=1) / len(rewards) ** 0.5
    return {name: float(value) for name, value in line.items()}


STEADY = {
    **{"stage": "dapo", "rollout/constant_groups": 0.2, "rollout/identical_groups": 0.0, "rollout/log_probs": -0.4},
    **{"rollout/raw_reward": 1.0, "rollout/version_lag": 0, "adapter/b_norm": 7.15, GAP: 0.03},
    "rollout/drawn_groups": 40,
}


def judged(lines, max_gap=0.3, teacher=None):
    """Each line with the guard's counters, and its signs."""
    rows = []
    for step, line in enumerate(lines, 1):
        signs = guard.judge(row := STEADY | {"step": step} | line, [rows], 7.15, max_gap, "", teacher)
        rows.append(row)
        yield row, signs


def ending(lines, teacher=None):
    """How the default patience ends the run, and at which step."""
    for row, _ in judged(lines, teacher=teacher):
        for how, counter in (("collapsed", guard.UNHEALTHY_STEPS), ("finished", guard.SOLVED_STEPS)):
            if row[counter] >= GuardSettings().patience:
                return how, row["step"]
    return None, None
