"""What a generator's settings say about themselves, on either engine."""

import importlib.util

import pytest

from forge.generation.config import GeneratorConfig


@pytest.fixture(autouse=True)
def vllm_is_installed(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name == "vllm" or find_spec(name, *rest)
    )


def config(engine_args=None, **sampling_params):
    return GeneratorConfig(engine_args={"model": "m"} | (engine_args or {}), sampling_params=sampling_params)


@pytest.mark.parametrize(
    "params, on_vllm",
    [
        ({}, True),
        ({"top_k": 50, "top_p": 0.9}, True),
        ({"top_p": 0.9, "temperature": 0}, True),
        ({"top_p": 0.9}, False),
        ({"top_k": 5000}, False),
    ],
)
def test_vllm_reports_kept_tokens_only_with_a_small_top_k(params, on_vllm):
    assert config(**params).reports_kept_tokens(1, with_gpus=False)
    assert config(**params).reports_kept_tokens(1, with_gpus=True) == on_vllm


@pytest.mark.parametrize(
    "settings, with_gpus, unused",
    [
        (config({"seed": 1, "max_num_seqs": 4}, top_p=0.9, top_k=5), False, []),
        (config({"enforce_eager": False, "block_size": None}), False, ["engine_args.enforce_eager"]),
        (config({"enforce_eager": True, "logprobs_mode": "raw_logits"}), True, ["engine_args.logprobs_mode"]),
        (config(temperature=0, top_p=0.9, top_k=-1), False, ["sampling_params.top_p"]),
        (config({"seed": 0}, temperature=0, top_k=5), True, ["engine_args.seed", "sampling_params.top_k"]),
        (config({"seed": 1}, seed=2), False, ["engine_args.seed"]),
        (config(top_k=1, top_p=0.5), False, ["sampling_params.top_p"]),
    ],
)
def test_keys_without_an_effect_are_named(settings, with_gpus, unused):
    assert sorted(settings.unused_keys(1, with_gpus)) == unused
