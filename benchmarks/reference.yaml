# The reference run. Figures of different versions compare only while it stays as it is.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/reference
steps: 20
prompts_per_step: 8
group_size: 8
max_policy_age: 1
dataset: {path: ../forge/recipes/quickstart/train.jsonl}
eval: {path: ../forge/recipes/quickstart/eval.jsonl, every: 10}
rewards: [math]
policy:
  sampling_params: {max_tokens: 16, temperature: 1.0}
trainer:
  optimizer: {lr: 2.0e-5}
  checkpoint: {interval: 10}
