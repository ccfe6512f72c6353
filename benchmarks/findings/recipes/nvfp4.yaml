# The demo. The recipes that have no SFT begin with this one's.
run_dir: nvfp4-${seed}
seed: 0
model: {base: tiny-glm, quant: nvfp4, lora: {rank: 8, alpha: 16}}
env: {id: nibble/Mario-v0}
sft: {teacher_episodes: 80, steps: 300, lr: 5.0e-3, schedule: cosine, warmup_steps: 10}
dapo: {steps: 25, lr: 5.0e-4, entropy: 0, clip_high: 0.28, dynamic_sampling: true}
rollout: {max_tokens: 1}
eval: {episodes: 0}
checkpoint: {keep: 100}
guard: {patience: null}  # It only warns, so that a collapse is seen to its end.
wandb: {mode: disabled}
