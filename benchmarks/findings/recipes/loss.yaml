# Each loss at its defaults. It stops half-way up the curve, since all would look alike at the top.
run_dir: loss-${dapo.loss}-${seed}
seed: 0
model: {base: tiny-glm, warm_start: "nvfp4-${seed}/checkpoints/sft-000300/adapter", lora: {rank: 8, alpha: 16}}
env: {id: nibble/Mario-v0}
dapo: {steps: 15, lr: 5.0e-4, loss: dapo}
rollout: {max_tokens: 1}
eval: {episodes: 0}
checkpoint: {keep: 100}
guard: {patience: null}  # It only warns, so that a collapse is seen to its end.
wandb: {mode: disabled}
