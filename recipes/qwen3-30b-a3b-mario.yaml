# Qwen3-30B-A3B, in NVFP4, learns Mario on one H100, where trainer and embedded engine take turns.
# The first launch downloads 61 GB of bf16 weights, and quantizes the experts.
run_dir: runs/qwen3-30b-a3b-mario
model:
  base: Qwen/Qwen3-30B-A3B
  quant: nvfp4
  lora: {rank: 16, alpha: 32, experts: shared_outer}
env:
  id: nibble/Mario-v0
  args: {view: map, teacher: search, lookahead: 7, pace: walk, slips: 0.3, level: [1-1, 1-4]}
sft:
  teacher_episodes: 80
  steps: 100
  batch_size: 8  # A row is a whole episode.
  lr: 1.0e-4
  schedule: cosine
  warmup_steps: 10
dapo:
  steps: 100
  lr: 1.0e-5
  groups: 4
  group_size: 16
trainer:
  token_budget: 16384
rollout:
  max_tokens: 32  # Eight presses, and the end of the turn.
  history: all
  routing_replay: true
plan:
  gpu: H100
  shared: true
