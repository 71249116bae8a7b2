# Teach a barely warmed-up model what the RL run knows, with no reward: the teacher grades each token.
recipe: distill
recipe_args: {teacher: outputs/orders/rl}
model: outputs/orders/warm
output_dir: outputs/orders/distilled
steps: 45
prompts_per_step: 16
group_size: 2
dataset: {path: orders.xlsx, prompt_field: message, system_prompt: Give the order's code.}
eval: {fraction: 0.2, every: 45, limit: 50}
policy:
  sampling_params: {max_tokens: 20}
trainer:
  optimizer: {lr: 5.0e-5}
  lr_scheduler: {name: cosine, min_ratio: 0.1}
  checkpoint: {interval: 45}
