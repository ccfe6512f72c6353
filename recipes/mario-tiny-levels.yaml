# The tiny GLM of mario-tiny trains on four levels, and is evaluated on four that it never saw.
run_dir: runs/mario-tiny-levels
seed: 0
model:
  base: tiny-glm
  lora: {rank: 8, alpha: 16}
env:
  id: nibble/Mario-v0
  args:
    level: [1-1, 3-2, 4-1, 5-1]
sft:
  teacher_episodes: 80
  steps: 300
  batch_size: 64
  lr: 5.0e-3
  schedule: cosine
  warmup_steps: 10
dapo:
  steps: 15
  lr: 5.0e-4
  groups: 4
  group_size: 16
eval:
  episodes: 64
  args:
    level: [2-1, 5-2, 6-1, 7-1]
    start_delay: 60
rollout:
  max_tokens: 1  # Each of Mario's actions is one token.
