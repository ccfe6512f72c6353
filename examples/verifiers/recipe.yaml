# Granite 3.1 1B trains on a verifiers environment.
# In this folder: pip install verifiers==0.1.10 && python bridge.py stockroom && nibble train recipe.yaml
run_dir: runs/verifiers
model: {base: ibm-granite/granite-3.1-1b-a400m-instruct, quant: nvfp4, lora: {experts: shared_outer}}
env:
  agent: bridge.py:solve
  args: {data: train.parquet, env_id: stockroom, max_turns: 4}  # Those after env_id go to its load_environment.
dapo: {steps: 100, lr: 2.0e-5, groups: 8, group_size: 8, minibatches: 2}
rollout: {max_tokens: 128}
eval:
  at_start: true
  every: 20
  args: {data: test.parquet}
