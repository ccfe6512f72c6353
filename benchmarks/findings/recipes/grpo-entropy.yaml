# Neither clip-higher nor dynamic sampling, and an entropy bonus.
run_dir: grpo-entropy-${seed}
seed: 0
model: {base: tiny-glm, warm_start: "nvfp4-${seed}/checkpoints/sft-000300/adapter", lora: {rank: 8, alpha: 16}}
env: {id: nibble/Mario-v0}
dapo: {steps: 25, lr: 5.0e-4, entropy: 0.1, clip_high: 0.2, dynamic_sampling: false}
rollout: {max_tokens: 1}
eval: {episodes: 0}
checkpoint: {keep: 100}
guard: {patience: null}  # It only warns, so that a collapse is seen to its end.
wandb: {mode: disabled}
