# A small random chat model learns Mario from the flagship's map, and is evaluated on four levels that it never saw.
run_dir: runs/mario-map
seed: 0
model:
  base: tiny-map
  lora: {rank: 16, alpha: 16}
env:
  id: nibble/Mario-v0
  args:
    view: map
    columns: 8
    rows: 8
    gauges: [offset, y, speed, rise, motion]
    rules: false
    teacher: search
    lookahead: 7
    pace: walk
    presses: 2
    slips: 0.3
    level: [1-1, 1-2, 2-3, 3-1, 4-1, 4-2, 6-2, 8-1, 8-2]
    start_anywhere: true
    stretch: 400
sft:
  teacher_episodes: 1000
  steps: 1000
  batch_size: 64
  lr: 3.0e-3
  schedule: linear
  warmup_steps: 50
dapo:
  steps: 10
  lr: 2.0e-4
  groups: 16
  group_size: 8
eval:
  episodes: 54
  args: {level: [3-2, 5-1, 8-3], start_anywhere: false, stretch: null, start_delay: 60}
  sets:
    trained: {start_anywhere: false, stretch: null, start_delay: 60}
rollout:
  max_tokens: 3
checkpoint:
  every: 500
