# A random two-layer GLM in NVFP4 learns to clear World 1-1, in minutes on two CPU cores.
run_dir: runs/mario-tiny
seed: 0
model:
  base: tiny-glm
  lora: {rank: 8, alpha: 16}
env:
  id: nibble/Mario-v0
sft:
  teacher_episodes: 80
  steps: 300
  batch_size: 64
  lr: 5.0e-3
  schedule: cosine
  warmup_steps: 10
dapo:
  steps: 80
  lr: 5.0e-4
  groups: 4
  group_size: 16
  target: {metric: env/is_success, value: 0.92, steps: 3}
rollout:
  max_tokens: 1  # Each of Mario's actions is one token.
