# The first 5 layers of GLM-5.2, 3 dense and 2 with experts, on one or two GPUs of 80 GB.
# It tries the real weights, shapes and tokenizer cheaply. So few layers are no language model.
run_dir: runs/glm-5.2-5-layers
model:
  base: nvidia/GLM-5.2-NVFP4
  layers: 5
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
  token_budget: 8192
rollout:
  max_tokens: 32  # Eight presses, and the end of the turn.
  history: all
