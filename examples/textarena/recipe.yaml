# Granite 3.1 1B trains on TextArena's game of higher or lower.
# In this folder: pip install textarena && nibble train recipe.yaml
run_dir: runs/textarena
model: {base: ibm-granite/granite-3.1-1b-a400m-instruct, quant: nvfp4, lora: {experts: shared_outer}}
env:
  id: arena.py:Arena
  args: {game: GuessTheNumber-v0, max_turns: 6}  # Halving the range finds any of the 20 numbers in 5 guesses.
chat:
  system: Reply with only your move, in square brackets.
dapo: {steps: 100, lr: 2.0e-5, groups: 8, group_size: 8, minibatches: 2}
rollout: {max_tokens: 32, history: all}
eval: {at_start: true, every: 20}
