# Show the model how its tool is called, on bare sums.
recipe: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/calculator/sft
steps: 10
dataset: {path: "problems.py:demonstrations"}
trainer:
  optimizer: {lr: 2.0e-4}
  lr_scheduler: {name: linear, warmup_steps: 2}
