# Granite 3.1 1B trains on reasoning-gym's chains of sums.
# In this folder: pip install reasoning-gym && nibble train recipe.yaml
run_dir: runs/reasoning-gym
model: {base: ibm-granite/granite-3.1-1b-a400m-instruct, quant: nvfp4, lora: {experts: shared_outer}}
env:
  id: puzzles.py:Puzzles
  args: {name: chain_sum, size: 10000, max_terms: 4, max_digits: 3}
dapo: {steps: 100, lr: 2.0e-5, groups: 8, group_size: 8, minibatches: 2}
rollout: {max_tokens: 384}
eval:
  at_start: true
  every: 20
  episodes: 200
  args: {first: 10000, size: 200}  # The puzzles that follow those of training.
