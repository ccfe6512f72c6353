# gpt-oss-20b learns Mario on one H100. Trainer and SGLang each hold the base, and take turns with the rest.
run_dir: runs/gpt-oss-20b-mario
model:
  base: openai/gpt-oss-20b
  lora: {rank: 32, alpha: 64, targets: [attention]}  # SGLang has no LoRA for its experts.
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
    start_anywhere: true
    stretch: 250  # Few stretches hold a flag, so read the flag rate of the evaluations.
sft:
  teacher_episodes: 800  # Of about 6 turns each.
  steps: 100
  batch_size: 128  # A row is one turn.
  lr: 1.0e-4
  schedule: cosine
  warmup_steps: 10
dapo:
  steps: 350
  lr: 1.0e-5
  groups: 20
  group_size: 6
eval:
  every: 25
  args:
    level: [3-3, 5-2, 6-1, 7-1]  # Never trained on.
    start_anywhere: false
    stretch: null
trainer:
  token_budget: 16384
rollout:
  engine: sglang
  colocate: true
  max_tokens: 40  # The channel's header, eight presses, and the end of the turn. SFT teaches it not to think first.
  history: 2  # Its template rewrites each past reply, so turns would share no sample even with `all`.
  routing_replay: true  # In bf16, near ties send a token to other experts in the trainer than in SGLang.
  sglang: {concurrency: 64}
plan:
  gpu: H100
