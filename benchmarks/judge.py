"""256 episodes of a prompt, whose async judge takes 1 s for each, through a rollout worker. Exits 1 above 3 s."""

import asyncio
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

EPISODES, GROUP_SIZE, JUDGE_SECONDS, MOST_SECONDS, ROUNDS = 256, 16, 1.0, 3.0, 5


async def judge(reply: str) -> float:
    await asyncio.sleep(JUDGE_SECONDS)
    return 1.0


def main() -> None:
    # Workers import this file for the judge, and need none of these.
    from nibble.policy.lora.warm_start import resolve_model
    from nibble.policy.settings import ModelSettings
    from nibble.rl.cluster.process import prepare_model_process
    from nibble.rollout.fleet.worker import RolloutWorker
    from nibble.rollout.play.episodes import EpisodeSeeds
    from nibble.rollout.settings import EnvSettings, RolloutSettings

    from support.contest import Scores, announce

    prepare_model_process(use_gpu=False)
    announce("An async judge")
    scores, seconds = Scores(), []
    seeds = [EpisodeSeeds(number // GROUP_SIZE, number) for number in range(EPISODES)]
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "tasks.jsonl")).write_text("".join(f'{{"prompt": "{n}?"}}\n' for n in range(EPISODES)))
        env = EnvSettings(id="nibble/Prompts-v0", args={"data": str(data), "reward": f"{__file__}:judge"})
        model = resolve_model(ModelSettings(base="tiny-glm"), None)
        with closing(RolloutWorker(model, env, RolloutSettings(max_tokens=1))) as worker:
            for _ in range(ROUNDS):
                began = time.perf_counter()
                episodes = worker.play(seeds, None)
                seconds.append(time.perf_counter() - began)
                assert [episode.reward for episode in episodes] == [1] * EPISODES
    line = f"{EPISODES} episodes: {median(seconds):.2f} s, and {seconds[0]:.2f} s at first, against {MOST_SECONDS:g} s"
    scores.judge(line, median(seconds) < MOST_SECONDS)
    scores.finish()


if __name__ == "__main__":
    main()
