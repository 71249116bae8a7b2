"""`forge doctor --self-test`: run each device path on a tiny random model, and compare it with the CPU.

The expected values come from plain transformers in fp32, which shares no code with what is tested.
"""

import asyncio
import contextlib
import logging
import os
import random
import tempfile
import traceback
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from forge.actors.generator import Generator
from forge.actors.trainer import RLTrainer
from forge.controller import ServiceHandle
from forge.runtime.base import visible_gpus
from forge.runtime.cluster import runtime_name
from forge.types import Episode
from forge.util.device import get_device_name
from forge.util.text import printable

CHECKS = ("logprobs", "sampling", "step", "sync", "resume")
# Of a log-probability, and for the step a share of its length. The step moves log-probabilities by over 1.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.2}

_SHAPE = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "tie_word_embeddings": True,
}
# With so large an `eps`, AdamW's step follows the gradient's size, and not only its sign.
_OPTIMIZER: dict[str, Any] = {"lr": 0.5, "eps": 1.0, "weight_decay": 0.0}
_TEMPERATURE = 0.8
_CALL_SECONDS = 300


@dataclass(frozen=True)
class Setup:
    """A trainer and a generator: one row of the table."""

    name: str
    with_gpus: bool
    dtype: str = "bfloat16"
    family: str = "qwen3"
    engine: str = "pytorch"
    procs: int = 1
    trainer: dict[str, Any] = field(default_factory=dict)


def available_setups() -> list[Setup]:
    """The paths that this machine has. The rarer ones run on its GPU if it has one."""
    gpus = len(visible_gpus()) if get_device_name() != "cpu" else 0
    gpu, dtype = gpus > 0, "bfloat16" if gpus else "float32"
    setups = [Setup(name, on_gpu, name) for on_gpu in sorted({False, gpu}) for name in TOLERANCES]
    recomputing = {"parallelism": {"activation_checkpointing": True}}
    setups += [
        Setup("recomputed layers", gpu, dtype, trainer=recomputing),
        Setup("another family", gpu, dtype, family="olmo2"),
    ]
    if find_spec("peft"):
        setups.append(Setup("LoRA", gpu, dtype, trainer={"lora": {"r": 8}}))
    if find_spec("vllm"):
        setups.append(Setup("vLLM", gpu, engine="vllm"))
    if gpus > 1 and runtime_name() != "local":
        setups += setups_of_two_ranks(with_gpus=True)
    return setups


def setups_of_two_ranks(with_gpus: bool) -> list[Setup]:
    split = {"parallelism": {"tensor_parallel_degree": 2}}
    return [
        Setup("2 ranks, FSDP2", with_gpus, procs=2),
        Setup("2 ranks, split layers", with_gpus, procs=2, trainer=split),
    ]


async def self_test(setups: list[Setup] | None = None) -> bool:
    """Print each setup's largest errors, and return whether all are within their tolerance."""
    transformers.utils.logging.disable_progress_bar()
    print("The largest difference from transformers on the CPU, on a tiny random model:\n")
    print(f"{'device':<8}{'path':<23}{''.join(f'{name:>10}' for name in (*CHECKS, 'limit'))}  result")
    passed, tracebacks = True, []
    for setup in setups or available_setups():
        errors, limit = {}, TOLERANCES[setup.dtype]
        try:
            with tempfile.TemporaryDirectory(prefix="forge-self-test-") as folder, _surroundings(setup):
                async for check, error in _measure(setup, Path(folder)):
                    errors[check] = error
            result = "ok" if all(error <= limit for error in errors.values()) else "WRONG"
        except Exception as error:
            result = f"FAILED: {type(error).__name__}"
            tracebacks.append(f"\n{setup.name}:\n{traceback.format_exc()}")
        passed &= result == "ok"
        cells = "".join(f"{errors[check]:>10.1e}" if check in errors else f"{'-':>10}" for check in CHECKS)
        device = get_device_name() if setup.with_gpus else "cpu"
        print(f"{device:<8}{setup.name:<23}{cells}{limit:>10.1e}  {result}", flush=True)
    for line in "".join(tracebacks).splitlines():
        print(printable(line))
    return passed


def save_random_model(folder: Path, family: str, shape: dict[str, Any], dtype: torch.dtype) -> None:
    """Write a model that needs no download, with a tokenizer of single bytes. `torch.device` says where."""
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **shape | ids)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    symbols = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"<{index}>" for index in range(len(symbols), config.vocab_size)]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=symbols[0])
    tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def _surroundings(setup: Setup) -> Iterator[None]:
    """Run single ranks as threads, which start at once. Several need the usual runtime's processes."""
    usual = runtime_name()
    os.environ["DISTRIBUTED_BACKEND"] = "local" if setup.procs == 1 else usual
    logging.disable(logging.INFO)  # notices would come between the table's rows
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        os.environ["DISTRIBUTED_BACKEND"] = usual


async def _measure(setup: Setup, folder: Path) -> AsyncIterator[tuple[str, float]]:
    """Sample, train, sync and resume, and yield each check's error."""
    save_random_model(folder / "model", setup.family, _SHAPE, torch.float32)
    initial, episodes = _load(folder / "model"), _episodes()
    async with _actors(setup, folder) as (trainer, policy):
        yield "logprobs", _gap(await trainer.logprobs.call_one(episodes), _logprobs(initial, episodes))
        yield "sampling", await _sampling_error(policy, initial, episodes)

        await trainer.train_step.call(episodes)
        await trainer.export_model.call(str(folder / "trained"))
        trained = _load(folder / "trained")
        if "lora" not in setup.trainer:  # its step depends on the adapters' random start
            yield "step", _step_error(initial, trained, episodes)

        await trainer.push_weights.call(policy_version=1)
        await policy.update_weights.fanout(version=1)
        yield "sync", await _sampling_error(policy, trained, episodes)

        await trainer.save_checkpoint.call()
        await trainer.train_step.call(episodes)
        [checkpoint] = (folder / "checkpoints").glob("step-*")
        await trainer.load_checkpoint.call(str(checkpoint))
        yield "resume", _gap(await trainer.logprobs.call_one(episodes), _logprobs(trained, episodes))


@contextlib.asynccontextmanager
async def _actors(setup: Setup, folder: Path) -> AsyncIterator[tuple[Any, ServiceHandle]]:
    options: dict[str, Any] = {"procs": setup.procs, "with_gpus": setup.with_gpus, "gpu_group": "self-test"}
    options |= {"start_timeout": _CALL_SECONDS, "call_timeout": _CALL_SECONDS, "max_restarts": 0}
    model = {"model": str(folder / "model"), "dtype": setup.dtype}
    async with contextlib.AsyncExitStack() as stack:
        trainer = await RLTrainer.options(**options).as_actor(
            **model | setup.trainer,
            micro_batch_tokens=256,
            loss={"name": "cross_entropy"},
            optimizer=_OPTIMIZER | {"max_grad_norm": None},
            checkpoint={"folder": str(folder / "checkpoints")},
        )
        stack.push_async_callback(trainer.shutdown)
        policy = await Generator.options(**options).as_service(
            engine=setup.engine,
            engine_args=model | {"tensor_parallel_size": setup.procs, "kv_cache_memory_bytes": 1 << 28},
            sampling_params={"n": 3, "max_tokens": 8, "temperature": _TEMPERATURE, "seed": 0},
        )
        stack.push_async_callback(policy.shutdown)
        yield trainer, policy


def _episodes() -> list[Episode]:
    """Two groups that share their prompts, with uneven lengths, which fill more than one micro-batch."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(1, 257), k=count)

    return [
        Episode(prompt, tokens(length), None, advantage, temperature=_TEMPERATURE)
        for prompt in (tokens(140), tokens(9))
        for length, advantage in ((41, 1.0), (5, -0.5), (26, 0.7))
    ]


def _load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _logprobs(model: Any, episodes: list[Episode]) -> list[torch.Tensor]:
    rows = []
    for episode in episodes:
        ids, count = torch.tensor([episode.prompt_ids + episode.token_ids]), len(episode.token_ids)
        logits = model(ids).logits[0, -count - 1 : -1] / _TEMPERATURE
        rows.append(logits.log_softmax(-1).gather(1, ids[0, -count:, None])[:, 0])
    return rows


def _gap(actual: list[list[float]], expected: list[torch.Tensor]) -> float:
    gaps = [torch.tensor(row) - wanted.detach() for row, wanted in zip(actual, expected, strict=True)]
    return torch.cat(gaps).abs().max().item()


async def _sampling_error(policy: ServiceHandle, model: Any, episodes: list[Episode]) -> float:
    prompts = dict.fromkeys(tuple(episode.prompt_ids) for episode in episodes)
    groups = await asyncio.gather(*(policy.generate.route(list(prompt)) for prompt in prompts))
    completions = [completion for group in groups for completion in group]
    sampled = [Episode(each.prompt_ids, each.token_ids, None, 0.0) for each in completions]
    return _gap([completion.logprobs for completion in completions], _logprobs(model, sampled))


def _step_error(model: Any, trained: Any, episodes: list[Episode]) -> float:
    """Take the trainer's step on `model`, and compare the two steps in the tensor where they differ most."""
    before = [parameter.detach().clone() for parameter in model.parameters()]
    rows = zip(episodes, _logprobs(model, episodes), strict=True)
    weighted = torch.cat([row * torch.tensor(episode.advantage) for episode, row in rows])
    (-weighted.mean()).backward()
    torch.optim.AdamW(model.parameters(), **_OPTIMIZER).step()
    tensors = zip(before, model.parameters(), trained.parameters(), strict=True)
    errors = [(actual - wanted).norm() / (wanted - start).norm() for start, wanted, actual in tensors]
    return torch.stack(errors).max().item()
