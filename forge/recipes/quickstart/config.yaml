# Teach a 135M model to answer arithmetic questions. It takes minutes on a laptop's CPU.
# Given no config and no placement, `forge run` moves it to a GPU if there is one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/arithmetic
seed: 0
steps: 40
prompts_per_step: 16
group_size: 4
max_policy_age: 1
weight_sync: true
dataset: {path: train.jsonl}
eval: {path: eval.jsonl, every: 10}
rewards: [{fn: math, weight: 1.0}]
policy:
  engine: auto
  engine_args: {model: "${model}", tensor_parallel_size: 1}
  sampling_params: {max_tokens: 16, temperature: 0.8}
trainer:
  model: ${model}
  optimizer: {lr: 2.0e-5}
  lr_scheduler: {name: linear, total_steps: "${steps}", min_ratio: 0.1}
  checkpoint: {enable: true, folder: "${output_dir}/checkpoints", interval: 10}
  use_dcp: false
services:
  policy: {procs: 1, num_replicas: 1, with_gpus: false}
actors:
  trainer: {procs: 1, with_gpus: false}
