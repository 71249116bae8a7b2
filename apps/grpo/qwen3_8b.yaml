# Qwen3-8B on GSM8K, on 8 GPUs: make run-vllm ARGS="--config apps/grpo/qwen3_8b.yaml"
model: Qwen/Qwen3-8B
output_dir: outputs/qwen3_8b
steps: 500
prompts_per_step: 32
group_size: 8
max_policy_age: 1
dataset:
  path: openai/gsm8k
  config: main
  split: train
  system_prompt: Work the problem out, and put the final answer in \boxed{}.
  chat_template_kwargs: {enable_thinking: false}
eval: {split: test, every: 50}
rewards: [{fn: math}]
policy:
  engine: auto
  engine_args: {model: "${model}", tensor_parallel_size: 2}
  sampling_params: {max_tokens: 1024, temperature: 1.0}
trainer:
  model: ${model}
  optimizer: {lr: 1.0e-6}
  lr_scheduler: {warmup_steps: 10}
  loss: {name: grpo, beta: 0.0}
  micro_batch_tokens: 8192
  parallelism: {tensor_parallel_degree: 1, activation_checkpointing: true}
  checkpoint: {enable: true, folder: "${output_dir}/checkpoints", interval: 50}
services:
  policy: {procs: 2, num_replicas: 2, with_gpus: true}
actors:
  trainer: {procs: 4, with_gpus: true}
