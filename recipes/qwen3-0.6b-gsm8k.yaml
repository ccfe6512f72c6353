# Qwen3-0.6B, a small dense model, trains on GSM8K with the embedded engine. It is a rehearsal for one GPU of 24 GB.
run_dir: runs/qwen3-0.6b-gsm8k
seed: 0
model:
  base: Qwen/Qwen3-0.6B
  lora: {rank: 16, alpha: 32}
env:
  id: nibble/Prompts-v0
  args:
    data: {path: openai/gsm8k, name: main, split: train}
    prompt: question
    reward: math  # It takes the number after #### in the column `answer`.
chat:
  system: Solve the problem step by step, and put the final number in \boxed{}.
dapo:
  steps: 100
  lr: 2.0e-5
  warmup_steps: 10
  groups: 8
  group_size: 8
  minibatches: 2
eval:
  episodes: 128
  at_start: true
  every: 25
  temperature: 0
  args:
    data: {path: openai/gsm8k, name: main, split: test}
trainer:
  token_budget: 4096
rollout:
  max_tokens: 512
