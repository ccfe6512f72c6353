"""Comparing steps with cut episodes at one price.

A step charges them by the endings that it saw. A policy that is cut off wherever the ending would be costly sees none.
"""

from collections.abc import Sequence

from nibble.rl.watch.signs import Row

_SECTIONS = {
    "rollout": ("raw_reward", "over_budget_ratio", "capped_ratio"),
    **dict.fromkeys(("start_eval", "eval"), ("reward", "cut_ratio")),
}


def with_cuts_charged(rows: Sequence[Row], eval_set: str = "") -> list[Row]:
    """With each reward as if its cut episodes had been charged for the costliest ending of all `rows`.

    Of the named sets, that is done only for `eval_set`.
    """
    charged = list(rows)
    named = [f"start_eval/{eval_set}", f"eval/{eval_set}"] if eval_set else []
    for sections in (["rollout"], ["start_eval", "eval"], named):
        worst = min((row.get(f"{section}/ending_cost", 0) for row in rows for section in sections), default=0)
        for section in sections if worst else ():
            reward, *shares = (f"{section}/{name}" for name in _SECTIONS[section.partition("/")[0]])
            for at, row in enumerate(charged):
                if cut := sum(row.get(share, 0) for share in shares):
                    charged[at] = row | {reward: row[reward] + cut * (worst - row.get(f"{section}/ending_cost", 0))}
    return charged
