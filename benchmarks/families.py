"""A training step of other families against Llama's, at SmolLM2-135M's size, on random weights.

python benchmarks/families.py [MODEL_TYPE ...]
"""

import random
import statistics
import sys
import tempfile
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from forge.training.config import TrainerConfig
from forge.training.engine import TrainingEngine
from forge.types import Episode

BAR = 1.3
FAMILIES = ["gemma3_text", "granite", "olmo3", "phi3"]
SHAPE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "vocab_size": 49152,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}


def batch() -> list[Episode]:
    """Eight prompts after one system prompt, with eight samples of 16 tokens each."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [rng.randrange(SHAPE["vocab_size"]) for _ in range(count)]

    system = tokens(25)
    prompts = [system + tokens(20) for _ in range(8)]
    return [Episode(prompt, tokens(16), None, rng.gauss(0, 1)) for prompt in prompts for _ in range(8)]


def trainer(family: str) -> TrainingEngine:
    config = AutoConfig.for_model(family, **SHAPE, tie_word_embeddings=True, pad_token_id=0)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return TrainingEngine(TrainerConfig(model=folder), 1, torch.device("cpu"))


def step_seconds(engine: TrainingEngine) -> float:
    episodes, start = batch(), time.perf_counter()
    engine.train_step(episodes)
    return time.perf_counter() - start


def main() -> None:
    llama = trainer("llama")
    step_seconds(llama)
    for family in sys.argv[1:] or FAMILIES:
        other = trainer(family)
        step_seconds(other)
        rounds = [
            (step_seconds(other), step_seconds(llama)) for _ in range(3)
        ]  # in turns, to share any noise
        seconds, base = map(statistics.median, zip(*rounds, strict=True))
        print(f"{family}: {seconds:.2f} s a step, {seconds / base:.2f}x Llama's {base:.2f} s (bar: {BAR}x)")


if __name__ == "__main__":
    main()
