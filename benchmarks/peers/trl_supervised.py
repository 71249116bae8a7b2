"""TRL's SFTTrainer or DPOTrainer on a workload that `supervised.py` gives on standard input.

It writes `metrics.jsonl` with the keys that Forge uses.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

PACKED_LENGTH = 1024
# The model's own format, with the marks by which TRL finds the assistant's tokens.
MARKED_TEMPLATE = (
    "{{ preamble }}{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)

work = json.load(sys.stdin)
output = Path(work["output_dir"])
tokenizer = AutoTokenizer.from_pretrained(work["model"])


def load_model():
    return AutoModelForCausalLM.from_pretrained(work["model"], dtype=torch.float32)


def rendered(question: str) -> str:
    turns = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)


class Recorder(TrainerCallback):
    def on_step_begin(self, *_: object, **__: object) -> None:
        self.began = time.perf_counter()

    def on_log(self, args: object, state, *_: object, logs: dict, **__: object) -> None:
        if "loss" in logs:
            line = {"step": state.global_step, "seconds/step": time.perf_counter() - self.began}
            with (output / "metrics.jsonl").open("a") as file:
                print(json.dumps(line | {key: logs[key] for key in ("loss", "grad_norm")}), file=file)


common = {
    "output_dir": str(output),
    "num_train_epochs": 2 if work["timed"] else 1,
    "per_device_train_batch_size": work["size"],
    "train_sampling_strategy": "sequential",
    "learning_rate": work["lr"],
    "lr_scheduler_type": "constant",
    "max_length": PACKED_LENGTH,
    "use_cpu": True,
    "bf16": work["bf16"],
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "logging_steps": 1,
    "report_to": [],
    "disable_tqdm": True,
}
shared = {"processing_class": tokenizer, "callbacks": [Recorder()]}
if work["recipe"] == "sft":
    preamble = rendered("").partition("<|im_start|>user")[0]
    tokenizer.chat_template = MARKED_TEMPLATE.replace("{{ preamble }}", preamble)
    if work["timed"]:  # as many packed rows in a batch as give about Forge's number of steps
        tokens = sum(len(tokenizer.apply_chat_template(row["messages"])["input_ids"]) for row in work["rows"])
        steps = len(work["rows"]) // work["size"]
        common["per_device_train_batch_size"] = math.ceil(tokens / PACKED_LENGTH / steps)
    settings = SFTConfig(**common, assistant_only_loss=True, packing=work["timed"])
    trainer = SFTTrainer(load_model(), settings, train_dataset=Dataset.from_list(work["rows"]), **shared)
else:
    rows = Dataset.from_list([row | {"prompt": rendered(row["prompt"])} for row in work["rows"]])
    trainer = DPOTrainer(
        load_model(), load_model(), DPOConfig(**common, beta=0.1), train_dataset=rows, **shared
    )
trainer.train()
