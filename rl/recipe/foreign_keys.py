"""What the keys of TRL, PEFT and verl are here. A name with a dot is matched against the end of a key."""

from nibble.rl.recipe.keys import Key
from nibble.rl.recipe.schema import STAGES

VERL_SECTIONS = ("actor_rollout_ref", "actor", "optim", "algorithm", "data", "reward", "ray_kwargs", "global_profiler")
"""A key inside one is never a misspelling of ours."""

# Their names, and then our keys, with any remark after a colon. A * stands for both stages.
_OURS = {
    "output_dir default_local_dir": "run_dir",
    "run_name experiment_name": "run_dir: Its last part names the run in wandb",
    "resume_from_checkpoint resume_mode resume_from_path": "run_dir: A run always goes on from its last checkpoint",
    "data_seed data_loader_seed data.seed rollout.seed": "seed",
    "model_name_or_path base_model_name_or_path model.path partial_pretrain": "model.base",
    "revision model_revision": "model.base: Write it as owner/name@revision",
    "bf16 fp16 rollout.dtype": "model.dtype: It is auto, bf16 or fp32",
    "use_cpu": "model.device",
    "load_in_4bit bnb_4bit_quant_type": "model.quant",
    "r lora_r lora_rank lora.rank": "model.lora.rank",
    "lora_alpha lora.alpha": "model.lora.alpha",
    "target_modules lora_target_modules target_parameters lora_target_parameters exclude_modules": (
        "model.lora.targets: It lists the kinds of module to adapt, such as attention and experts"
    ),
    "lora_adapter_path": "model.warm_start",
    "dataset_name train_dataset train_files data": "sft.data env.args.data",
    "eval_dataset val_files": "eval.args eval.sets: Name the file there as data",
    "sft.eval_dataset": "sft.validation: It is the share of sft.data to hold out",
    "prompt_key": "env.args.prompt",
    "reward reward_funcs custom_reward_function": "env.args.reward: Write it as file.py:function",
    "reward_weights": "env.args.reward: Give it a list of {function: ..., weight: ...}",
    "tools tool_config_path function_tool_path": "env.args.tools: It lists functions, as file.py:function",
    "max_tool_calling_iterations max_assistant_turns": "env.args.max_turns: It counts replies, with the answer",
    "chat_template_kwargs apply_chat_template_kwargs": "chat.options",
    "max_steps total_training_steps": "*.steps",
    "num_train_epochs total_epochs": "*.steps: It counts steps, not epochs",
    "learning_rate optim.lr": "*.lr",
    "lr_scheduler_type warmup_style lr_decay_style": "*.schedule",
    "lr_warmup_steps": "*.warmup_steps",
    "warmup_ratio lr_warmup_steps_ratio": "*.warmup_steps: It counts steps, and is no share of them",
    "adam_beta1": "*.beta1",
    "adam_beta2": "*.beta2",
    "betas": "*.beta1 *.beta2",
    "optim.weight_decay": "*.weight_decay",
    "grad_clip clip_grad": "*.max_grad_norm",
    "per_device_train_batch_size gradient_accumulation_steps generation_batch_size train_batch_size": (
        "sft.batch_size dapo.groups: That is a whole step's rows or prompts, on all GPUs together"
    ),
    "num_generations n": "dapo.group_size",
    "ppo_mini_batch_size steps_per_generation": "dapo.minibatches: It counts the updates in a step, and is no size",
    "epsilon clip_ratio": "dapo.clip_low dapo.clip_high",
    "clip_ratio_low": "dapo.clip_low",
    "epsilon_high clip_ratio_high": "dapo.clip_high",
    "loss_type loss_mode loss_agg_mode importance_sampling_level adv_estimator scale_rewards norm_adv_by_std_in_grpo": (
        "dapo.loss: It also decides the normalization, and whether advantages are scaled"
    ),
    "beta kl_coef kl_ctrl use_kl_loss kl_loss_coef": "dapo.kl",
    "gamma": "dapo.discount: It discounts by turn, and not by token",
    "teacher_model teacher_model_name_or_path": "dapo.teacher.base dapo.teacher.adapter",
    "mask_truncated_completions": "dapo.mask_truncated",
    "vllm_importance_sampling_mode rollout_is": "dapo.importance: It is truncate or mask, for each token",
    "vllm_importance_sampling_clip_min": "dapo.importance_low",
    "vllm_importance_sampling_clip_max rollout_is_threshold": "dapo.importance_high",
    "entropy_coef entropy_coeff": "dapo.entropy",
    "filter_groups": "dapo.dynamic_sampling dapo.max_rounds",
    "max_num_gen_batches": "dapo.max_rounds",
    "n_gpus_per_node nnodes": "trainer.ranks: It counts the trainer's GPUs on all nodes",
    "tensor_model_parallel_size": "trainer.tp",
    "megatron.pipeline_model_parallel_size trainer.pipeline_model_parallel_size": "trainer.pp",
    "expert_model_parallel_size": "trainer.ep",
    "expert_tensor_parallel_size": "trainer.etp",
    "max_length max_seq_length max_prompt_length prompt_length vllm_max_model_length max_model_len": (
        "trainer.token_budget: It holds a prompt with its reply. A row or a prompt that is too long is refused, not cut"
    ),
    "ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu micro_batch_size_per_gpu use_dynamic_bsz packing": (
        "trainer.token_budget: Samples are always packed, into micro-batches of that many tokens"
    ),
    "gradient_checkpointing activation_checkpointing enable_gradient_checkpointing": "trainer.recompute",
    "use_vllm rollout.name": "rollout.engine: It is embedded or sglang",
    "vllm_mode hybrid_engine": "rollout.colocate",
    "vllm_tensor_parallel_size rollout.tensor_model_parallel_size": "rollout.gpus",
    "vllm_server_base_url vllm_server_host vllm_server_port": "rollout.sglang.urls: The servers are SGLang's",
    "max_num_seqs": "rollout.sglang.concurrency",
    "vllm_server_timeout": "rollout.sglang.start_timeout",
    "rollout.temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "top_k": "rollout.top_k",
    "stop_strings": "rollout.stop",
    "max_completion_length max_response_length response_length max_new_tokens": "rollout.max_tokens: It is for a turn",
    "overlong_buffer overlong_buffer_cfg": "rollout.overlong",
    "router_replay enable_rollout_routing_replay": "rollout.routing_replay",
    "eval_steps eval.steps eval_strategy test_freq": "sft.validate_every eval.every: That is a number of steps",
    "evaluation": "eval",
    "eval_on_start val_before_train": "eval.at_start",
    "val_max_samples": "eval.episodes",
    "do_eval": "eval.episodes: 0 turns evaluation off",
    "num_generations_eval val_kwargs.n eval.n eval.num_generations": "eval.samples",
    "val_kwargs.temperature val_kwargs.do_sample eval.do_sample": "eval.temperature: 0 is greedy",
    "save_steps save_strategy save_freq checkpoint.steps": "checkpoint.every: It is a number of steps",
    "save_total_limit max_actor_ckpt_to_keep": "checkpoint.keep",
    "report_to logger": "wandb.mode",
    "project_name": "wandb.project",
}
_ABSENT = {
    "ref kl_penalty kl_loss_type use_kl_in_reward sync_ref_model": (
        "nibble has no such option for its KL term, whose weight is dapo.kl"
    ),
    "critic critic_warmup lam": "nibble has no critic",
    "reward_model": "nibble loads no reward model, though a reward function may call one",
    "delta clip_ratio_c sapo_temperature_neg sapo_temperature_pos": "nibble has no key for that constant of a loss",
    "num_iterations ppo_epochs": "nibble has no second pass over a step's episodes",
    "min_p repetition_penalty": "nibble has no such option, though it has rollout.top_p and rollout.top_k",
    "optim optimizer adam_epsilon": "nibble has no choice of optimizer, which is AdamW, or of its epsilon",
    "lora_dropout dropout use_dora use_rslora bias modules_to_save": "nibble has no such option in its plain LoRA",
    "completion_only_loss assistant_only_loss": "nibble has no such switch, and takes the loss on replies",
    "load_best_model_at_end metric_for_best_model": "nibble has no such switch, and always keeps the best checkpoint",
    "rollout.mode": "nibble has no such switch",
}
_HINTS = {tuple(name.split(".")): hint for names, hint in (_OURS | _ABSENT).items() for name in names.split()}


def foreign_hint(key: Key) -> str | None:
    """What to write instead of `key`, if it is a known one of theirs."""
    if (hint := next(filter(None, (_HINTS.get(key[start:]) for start in range(len(key)))), None)) is None:
        return None
    if hint in _ABSENT.values():
        return f"{hint}: remove it"
    names, _, remark = hint.partition(": ")
    ours = list(dict.fromkeys(name.replace("*", stage) for stage in STAGES for name in names.split()))
    if key[0] == "sft":
        ours = [name for name in ours if name.startswith("sft.")] or ours
    elif key[0] in ("dapo", "eval", "rollout", "actor_rollout_ref"):
        ours = [name for name in ours if not name.startswith("sft.")]
    return f"did you mean {' or '.join(ours)}? {remark}".strip()
