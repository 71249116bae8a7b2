# Two of reasoning-gym's tasks in one run, each with its own reward and its own metrics.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/gym
steps: 10
dataset:
  - name: sums
    weight: 1
    path: "tasks.py:rows"
    args: {task: chain_sum, size: 2000, max_terms: 2, max_digits: 1}
    system_prompt: Give only the answer.
    rewards: [math]
  - name: names
    weight: 1
    path: "tasks.py:rows"
    args: {task: needle_haystack, size: 400, min_num_statements: 3, max_num_statements: 3}
    system_prompt: Give only the answer.
    rewards: ["names.py:first_is_right"]
eval: {fraction: 0.25, every: 10}
policy:
  sampling_params: {max_tokens: 12}
trainer:
  optimizer: {lr: 2.0e-5}
  checkpoint: {interval: 10}
