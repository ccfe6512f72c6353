# GLM-5.2 learns Mario: a trainer node and an engine node, each of 8 B200s.
run_dir: runs/glm-5.2-mario
model:
  base: nvidia/GLM-5.2-NVFP4
  lora: {rank: 16, alpha: 32, experts: shared_outer}
env:
  id: nibble/Mario-v0
sft:
  teacher_episodes: 80
  steps: 100
  batch_size: 8  # A row is a whole episode.
  lr: 1.0e-4
  schedule: cosine
  warmup_steps: 10
dapo:
  steps: 350
  lr: 1.0e-5
  groups: 4
  group_size: 16
trainer:
  ranks: 8
  tp: 4
  ep: 4
  etp: 2
  token_budget: 32768  # Mario's 400 turns, at up to 80 tokens each.
rollout:
  engine: sglang
  gpus: 8
  max_tokens: 8  # One word, and the end of the turn.
  history: all
  sglang: {concurrency: 64}  # With more long episodes at once, they would evict each other from the cache.
plan:
  gpu: B200
