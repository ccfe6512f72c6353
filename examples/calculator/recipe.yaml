# Granite 3.1 1B, in NVFP4, learns to use a calculator, through an agent on OpenAI's client. It runs on two CPU cores.
# In this folder: pip install openai && python make_tasks.py && nibble train recipe.yaml
run_dir: runs/calculator
model:
  base: ibm-granite/granite-3.1-1b-a400m-instruct
  quant: nvfp4
  lora: {rank: 8, alpha: 16, experts: shared_outer}
env:
  agent: agent.py:solve
  args: {data: train.jsonl}
dapo:
  steps: 5
  lr: 1.5e-4
  groups: 4
  group_size: 6
  minibatches: 2
  max_rounds: 2
eval:
  at_start: true
  args: {data: test.jsonl}
trainer:
  token_budget: 1024
rollout:
  max_tokens: 48  # A call takes about 35.
