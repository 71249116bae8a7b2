# Let the agent find out which sum each story needs. Only its final answer is scored.
model: outputs/calculator/sft
output_dir: outputs/calculator/rl
steps: 8
dataset: {path: "problems.py:stories"}
eval: {fraction: 0.2, every: 8, limit: 48}
agent: {fn: "agent.py:solve"}
rewards: [exact]
policy:
  sampling_params: {max_tokens: 48}
trainer:
  optimizer: {lr: 2.0e-5}
  checkpoint: {interval: 4}
