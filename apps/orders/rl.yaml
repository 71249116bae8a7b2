# Go on from the SFT run, with a checker in place of the desk's entries.
model: outputs/orders/sft
output_dir: outputs/orders/rl
steps: 12
dataset: {path: orders.xlsx, prompt_field: message, system_prompt: Give the order's code.}
eval: {fraction: 0.2, every: 12}
rewards: ["checker.py:correct"]
policy:
  sampling_params: {max_tokens: 20}
trainer:
  optimizer: {lr: 1.0e-5}
  checkpoint: {interval: 12}
