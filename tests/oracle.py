"""What plain transformers says, one unpadded sequence at a time, in fp32."""

import pytest
import torch
from transformers import AutoModelForCausalLM


def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def distributions(model, prompt_ids, token_ids, temperature=1.0):
    """[token, vocabulary] log-probabilities."""
    logits = model(torch.tensor([prompt_ids + token_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(1)


def logprobs(model, prompt_ids, token_ids, temperature=1.0):
    return distributions(model, prompt_ids, token_ids, temperature)[range(len(token_ids)), token_ids]


@torch.no_grad()
def greedy(model, prompt_ids, count):
    tokens = list(prompt_ids)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt_ids) :]


@torch.no_grad()
def assert_sampled_from(model, completions, temperature=1.0, tolerance=2e-4):
    assert completions
    for completion in completions:
        expected = logprobs(model, completion.prompt_ids, completion.token_ids, temperature)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)
