# Granite 3.1 1B, a pretrained MoE, in NVFP4, learns to answer sums. It runs on two CPU cores.
run_dir: runs/granite-moe-arithmetic
seed: 0
model:
  base: ibm-granite/granite-3.1-1b-a400m-instruct
  quant: nvfp4
  lora: {rank: 8, alpha: 16, experts: shared_outer}
env:
  id: nibble/Prompts-v0
  args:
    data: pkg://nibble/recipes/arithmetic/train.jsonl
    reward: nibble.recipes.arithmetic:reward
chat:
  system: Reply with only a number.
dapo:
  steps: 4
  lr: 1.0e-4  # At twice this, an update on the last few wrong sums can undo the rest.
  groups: 4
  group_size: 8
  minibatches: 2
eval:
  episodes: 200  # Each held-out prompt once.
  at_start: true
  args:
    data: pkg://nibble/recipes/arithmetic/test.jsonl
rollout:
  max_tokens: 6  # Three digits, a full stop, and the end of the turn.
