run_dir: run
model:
  base: tiny-glm
  lora: {rank: 1, alpha: 2}
env:
  id: game.py:Game
  args:
    api_key: ${oc.env:JUDGE_KEY}
sft: {data: rows.jsonl, steps: 4, batch_size: 4, lr: 1.0e-2, validation: 0.25}
dapo: {steps: 3, groups: 2, group_size: 4, minibatches: 1, lr: 1.0e-2}
rollout: {max_tokens: 1}
eval: {episodes: 8}
checkpoint: {keep: 1}
wandb: {mode: disabled}
