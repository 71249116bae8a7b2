"""A generator's settings, under vLLM's names."""

import importlib.util
from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from forge.errors import ConfigError
from forge.util.extras import install_command
from forge.util.schema import Settings, parse, suggest

# These tune vLLM and don't change what is sampled, so one config can serve both engines.
_VLLM_TUNING = {
    "block_size",
    "compilation_config",
    "disable_custom_all_reduce",
    "disable_log_stats",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
}


class SamplingParams(Settings):
    n: int = Field(1, ge=1)
    """Samples per prompt. A run sets this from `group_size`."""
    max_tokens: int = Field(256, ge=1)
    """The most new tokens in a sample."""
    temperature: float = Field(1.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from the likeliest tokens that hold this much probability; 1 is off."""
    top_k: int = Field(0, ge=-1)
    """Draw from this many of the likeliest tokens; 0 and -1 are off."""
    stop: list[str] = []
    """Strings that end a sample."""
    stop_token_ids: list[int] = []
    """Tokens that end a sample, besides the model's own end-of-sequence tokens."""
    ignore_eos: bool = False
    """Go on past the model's end-of-sequence tokens."""
    seed: int | None = Field(None, ge=0)
    """Fixes the draws of a request. A run derives one for each prompt from its own `seed`."""

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        strings = [value] if isinstance(value, str) else value or []
        if isinstance(strings, list) and "" in strings:
            raise ValueError("an empty stop string would end every sample at once. Remove it.")
        return strings

    def updated(self, changes: Any) -> "SamplingParams":
        given = parse(SamplingParams, changes, "sampling_params")
        return self.model_copy(update=given.model_dump(exclude_unset=True))


class EngineArgs(Settings):
    """Any other key goes to vLLM as it is."""

    model_config = ConfigDict(extra="allow")

    model: str
    """A Hub id or a folder."""
    tensor_parallel_size: int = Field(1, ge=1)
    """Ranks that each replica splits the model over. It must equal the service's `procs`."""
    pipeline_parallel_size: Literal[1] = 1
    """Only 1 is supported."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """`auto` is bf16 where the hardware is fast at it, otherwise fp32."""
    max_model_len: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its sample. By default the model's limit, if vLLM has room for it."""
    max_num_seqs: int = Field(256, ge=1)
    """The most samples in one decode step."""
    max_num_batched_tokens: int = Field(4096, ge=1)
    """The most prompt tokens in one prefill."""
    kv_cache_memory_bytes: int = Field(4 << 30, ge=1)
    """Requests wait while their keys and values might not fit in this much memory on each rank."""
    seed: int | None = Field(None, ge=0)
    """Seeds the requests that have no seed of their own."""
    trust_remote_code: bool = False
    """Run Python code that ships with the model."""


class GeneratorConfig(Settings):
    engine: Literal["auto", "pytorch", "vllm"] = "auto"
    """`auto` is vLLM when it is installed and the service has GPUs, otherwise the built-in engine."""
    engine_args: EngineArgs
    sampling_params: SamplingParams = SamplingParams()
    update_mode: Literal["drain", "in_flight"] = "drain"
    """`drain` finishes running requests before new weights go in; `in_flight` swaps between tokens."""

    @model_validator(mode="before")
    @classmethod
    def _without_nones(cls, values: Any) -> Any:
        """None is the constructor's default. With no `engine_args`, the error should name their `model`."""
        if not isinstance(values, dict):
            return values
        return {"engine_args": {}} | {key: value for key, value in values.items() if value is not None}

    def choose_engine(self, procs: int, with_gpus: bool) -> str:
        """The engine for a service of this shape, having checked that the settings suit both."""
        if (size := self.engine_args.tensor_parallel_size) != procs:
            raise ConfigError(
                f"engine_args.tensor_parallel_size is {size}, but the service has procs={procs}. "
                "Make them equal; for more copies of the model, raise num_replicas."
            )
        has_vllm = importlib.util.find_spec("vllm") is not None
        if self.engine == "vllm" and not has_vllm:
            raise ConfigError(f"engine: vllm needs vLLM. Run: {install_command('vllm')}")
        if self.engine == "vllm" or (self.engine == "auto" and with_gpus and has_vllm):
            return "vllm"
        if unknown := set(self.engine_args.model_extra or ()) - _VLLM_TUNING:
            key, known = min(unknown), [*EngineArgs.model_fields, *_VLLM_TUNING]
            raise ConfigError(
                f"Unknown key 'engine_args.{key}' for the pytorch engine. {suggest(key, known)}"
            )
        return "pytorch"
