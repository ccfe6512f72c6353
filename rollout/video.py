"""A GIF of an episode."""

import io

from PIL import Image

from rollout.environments import TextEnv
from rollout.episodes import Episode

_DEFAULT_FPS = 10


def can_film(env: TextEnv) -> bool:
    return "rgb_array" in env.metadata.get("render_modes", ())


def film(env: TextEnv, episode: Episode) -> bytes:
    """Repeat the episode's actions in `env`, which renders to arrays, and take a picture after each."""
    env.reset(seed=episode.seeds.env)
    pictures = []
    for turn in episode.turns:
        _, _, terminated, truncated, _ = env.step(turn.action)
        pictures.append(Image.fromarray(env.render()))  # type: ignore[arg-type]
        if terminated or truncated:
            break
    file = io.BytesIO()
    milliseconds = 1000 / env.metadata.get("render_fps", _DEFAULT_FPS)
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=milliseconds, loop=0)
    return file.getvalue()
