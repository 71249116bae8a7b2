# Any key can also be set on the command line: forge run --config config.yaml steps=5
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder
output_dir: outputs/run                     # running the same command again resumes from here
recipe: grpo                                # or sft, dpo, distill, or a class of your own
seed: 0

dataset:
  path: data.csv         # JSONL, JSON, CSV, TSV, xlsx, Parquet or a Hub dataset
  # prompt_field: question   # usual column names are recognised without these two
  # answer_field: answer
  # system_prompt: Answer with a number.
eval:
  fraction: 0.1          # the share of rows to hold out; or give `path: FILE` instead
  every: 10

rewards:                 # their weighted sum is what the model learns to raise
  - fn: reward.py:reward # or a built-in one: math, exact, regex, thinking, length
    weight: 1.0

steps: 20
prompts_per_step: 8
group_size: 8            # samples of each prompt, which are compared with each other

policy:
  sampling_params:
    max_tokens: 16       # raise this for longer answers
    temperature: 1.0

trainer:
  optimizer: {lr: 2.0e-5}
  # loss: {name: dapo}   # instead of grpo; or dr_grpo, gspo, cispo, rloo
  # lora: {r: 16}        # train adapters only, at about ten times the rate

# With a GPU, remove the # from these. The same gpu_group lets them share one card.
# services: {policy: {with_gpus: true, gpu_group: main}}
# actors: {trainer: {with_gpus: true, gpu_group: main}}
