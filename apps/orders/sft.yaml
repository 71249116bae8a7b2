# Learn the shop's order codes from what its desk entered, mistakes and all.
recipe: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/orders/sft
steps: 30
prompts_per_step: 16
dataset: {path: orders.xlsx, prompt_field: message, answer_field: entered, system_prompt: Give the order's code.}
eval: {fraction: 0.2, every: 30}
trainer:
  optimizer: {lr: 2.0e-4}
  lr_scheduler: {name: linear, warmup_steps: 3}
  checkpoint: {interval: 30}
