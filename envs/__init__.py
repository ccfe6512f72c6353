"""Text environments. Importing this package registers them with Gymnasium."""

import gymnasium

gymnasium.register("nibble/Mario-v0", entry_point="nibble.envs.mario.env:MarioEnv")
gymnasium.register("nibble/Prompts-v0", entry_point="nibble.envs.prompts.env:PromptsEnv")
