# Granite 3.1 1B, in NVFP4, trains on GSM8K from the hub, and is evaluated on its test split. It is sized for one GPU.
run_dir: runs/granite-moe-gsm8k
seed: 0
model:
  base: ibm-granite/granite-3.1-1b-a400m-instruct
  quant: nvfp4
  lora: {rank: 16, alpha: 32, experts: shared_outer}
env:
  id: nibble/Prompts-v0
  args:
    data: {path: openai/gsm8k, name: main, split: train}
    prompt: question
    reward: math  # It takes the number after #### in the column `answer`.
chat:
  system: Solve the problem step by step, and put the final number in \boxed{}.
dapo:
  steps: 200
  lr: 2.0e-5
  warmup_steps: 10
  groups: 16
  group_size: 8
  minibatches: 2
eval:
  at_start: true
  every: 25
  temperature: 0
  args:
    data: {path: openai/gsm8k, name: main, split: test}
rollout:
  max_tokens: 512
