run_dir: /FOLDER/run
seed: 0
model:
  base: tiny-glm
  layers: null
  quant: auto
  dtype: auto
  device: auto
  matmul: auto
  warm_start: null
  lora:
    rank: 1
    alpha: 2.0
    targets:
    - attention
    - mlp
    - shared_experts
    - experts
    experts: per_expert
env:
  id: /FOLDER/game.py:Game
  args:
    api_key: fixture-second-key
  timeout: 600
chat:
  system: null
  options: {}
sft:
  steps: 4
  lr: 0.01
  schedule: constant
  warmup_steps: 0
  beta1: 0.9
  beta2: 0.99
  weight_decay: 0.0
  max_grad_norm: 1.0
  data: /FOLDER/rows.jsonl
  teacher_episodes: 20
  batch_size: 4
  validation: 0.25
  validate_every: 50
dapo:
  groups: 2
  group_size: 4
  dynamic_sampling: true
  max_rounds: 10
  draw_ahead: 1
  steps: 3
  lr: 0.01
  schedule: constant
  warmup_steps: 0
  beta1: 0.9
  beta2: 0.99
  weight_decay: 0.0
  max_grad_norm: 1.0
  minibatches: 1
  clip_low: 0.2
  clip_high: 0.28
  entropy: 0.0
  target: null
trainer:
  ranks: 1
  tp: 1
  pp: 1
  ep: 1
  etp: 1
  token_budget: 8192
  recompute: true
  restarts: 3
rollout:
  engine: embedded
  gpus: 1
  replicas: 1
  temperature: 1.0
  max_tokens: 1
  max_episode_tokens: null
  overlong: null
  max_dropped: 0.5
  history: 0
  overlap: false
  routing_replay: false
  colocate: false
  restarts: 3
  sglang:
    python: null
    flags: []
    urls: []
    adapter_dir: null
    concurrency: 256
    timeout: 900
    start_timeout: 7200
plan:
  gpu: null
eval:
  episodes: 8
  every: null
  at_start: false
  args: {}
checkpoint:
  every: 10
  keep: 1
guard:
  patience: 5
wandb:
  project: nibble
  mode: disabled
