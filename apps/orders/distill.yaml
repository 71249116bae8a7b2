# Teach a barely warmed-up model what the RL run knows, with no reward: the teacher grades each token.
recipe: distill
recipe_args: {teacher: outputs/orders/rl}
model: outputs/orders/warm
output_dir: outputs/orders/distilled
steps: 25
prompts_per_step: 16
group_size: 2
dataset: {path: orders.xlsx, prompt_field: message, system_prompt: Give the order's code.}
eval: {fraction: 0.2, every: 25, limit: 50}
policy:
  sampling_params: {max_tokens: 20}
trainer:
  optimizer: {lr: 5.0e-5}
  checkpoint: {interval: 25}
