# A small random chat model learns Mario from the flagship's map, and is evaluated on four levels that it never saw.
run_dir: runs/mario-map
seed: 0
model:
  base: tiny-map
  lora: {rank: 16, alpha: 16}
env:
  id: nibble/Mario-v0
  args:
    level: [1-1, 3-2, 4-1, 5-1]
    view: map
    columns: 8
    rows: 8
    gauges: [offset, y, speed, rise, motion]
    rules: false  # The model reads no English.
    teacher: search
    lookahead: 7
    pace: walk
    clearance: 28
    presses: 2
    slips: 0.3
    start_delay: 60
    start_anywhere: true
    stretch: 250
sft:
  teacher_episodes: 3000
  steps: 1200
  batch_size: 128
  lr: 3.0e-3
  schedule: linear
  warmup_steps: 50
dapo:
  steps: 150
  lr: 6.0e-4
  schedule: linear
  groups: 20
  group_size: 6
  entropy: 0.01  # With less, whole groups can die alike at one place, which teaches nothing.
eval:
  episodes: 120
  args: {level: [2-1, 5-2, 6-1, 7-1], start_anywhere: false, stretch: null}
  sets:
    trained: {start_anywhere: false, stretch: null}
rollout:
  max_tokens: 3
checkpoint:
  every: 100
