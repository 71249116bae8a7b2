"""What is particular to vLLM. test_generator.py holds it to the promises of every engine."""

import asyncio
import os
import shutil
import signal

import pytest

from forge.actors.generator import Generator
from forge.actors.trainer import RLTrainer
from forge.controller.provisioner import shutdown
from forge.errors import ConfigError, ReplicaDiedError
from tests.oracle import assert_sampled_from, reference_model

pytestmark = pytest.mark.vllm


@pytest.fixture(autouse=True)
async def stop_actors():
    yield
    await shutdown()


async def test_models_that_it_would_update_wrongly_are_refused(tiny_model, tmp_path):
    unusual = shutil.copytree(tiny_model("gpt_neox"), tmp_path / "unusual")
    reference_model(tiny_model("gpt_neox")).save_pretrained(unusual, save_original_format=False)
    for folder, reason in [(str(unusual), "can't match"), (tiny_model("mixtral"), "experts")]:
        with pytest.raises(ConfigError, match=reason):
            await Generator.as_service("vllm", {"model": folder})


async def test_renamed_weights_are_updated_and_settings_out_of_range_do_no_harm(tiny_model):
    first, second = (
        tiny_model("gpt_neox", seed, hidden_size=128, num_attention_heads=2) for seed in range(2)
    )
    policy = await Generator.as_service("vllm", {"model": first, "dtype": "float32", "max_model_len": 9999})
    trainer = await RLTrainer.as_actor(second, dtype="float32")
    await trainer.push_weights.call(1)
    await policy.update_weights.fanout(1)
    with pytest.raises(ConfigError, match=r"from 0\.01 to 2"):
        await policy.generate.route("Hello", {"temperature": 0.001})
    assert_sampled_from(reference_model(second), await policy.generate.route("Hello", {"max_tokens": 5}))


async def test_a_small_cache_is_announced_and_a_death_within_a_call_is_noticed(tiny_model, capfd):
    model = tiny_model(max_position_embeddings=100_000)
    policy = await Generator.as_service("vllm", {"model": model, "kv_cache_memory_bytes": 1 << 22})
    await policy.generate.route("Hello", {"max_tokens": 2})
    assert "not the model's 100000" in "".join(capfd.readouterr())
    with pytest.raises(ReplicaDiedError, match="lost its vLLM engine"):
        async with asyncio.timeout(60):
            await policy.validate_model_params.route(lambda *_: os.kill(os.getppid(), signal.SIGKILL))
