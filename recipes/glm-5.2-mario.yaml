# GLM-5.2 learns Mario: a trainer node and an engine node, each of 8 B200s.
run_dir: runs/glm-5.2-mario
model:
  base: nvidia/GLM-5.2-NVFP4
  lora: {rank: 16, alpha: 32, experts: shared_outer}
env:
  id: nibble/Mario-v0
  args:
    view: map
    teacher: search
    lookahead: 7  # So that the teacher's choices follow from the map.
    pace: walk
    slips: 0.3
    level: [1-1, 1-3, 1-4, 2-3, 2-4, 3-1, 3-2, 4-1, 5-1, 8-2]
    start_delay: 60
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
eval:
  every: 25
  args:
    level: [3-3, 5-2, 6-1, 7-1]  # Never trained on.
trainer:
  ranks: 8
  tp: 4
  ep: 4
  etp: 2
  token_budget: 32768  # Over 200 turns. The teacher needs 40 to 70 on these levels.
rollout:
  engine: sglang
  gpus: 8
  max_tokens: 32  # Eight presses, and the end of the turn.
  history: all
  routing_replay: true  # In bf16, near ties send a token to other experts in the trainer than in SGLang.
  sglang: {concurrency: 64}  # With more long episodes at once, they would evict each other from the cache.
plan:
  gpu: B200
