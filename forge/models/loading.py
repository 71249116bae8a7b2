"""Load a causal language model and its tokenizer, and read the facts that Forge needs from its config."""

import threading
from pathlib import Path
from typing import Any

import torch
import transformers

from forge.errors import ConfigError

TUNED_FAMILIES = ("llama", "qwen2", "qwen3")

# transformers patches global state while it builds a model, and local actors are threads of one process.
_building = threading.Lock()


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 where the hardware multiplies it natively; emulated, it is slower than fp32."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        fast = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.bfloat16 if fast else torch.float32


def load_model_config(folder: str, trust_remote_code: bool = False) -> Any:
    config = _load(transformers.AutoConfig, folder, trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"The model in {folder} is quantized. Use its bf16 or fp32 release.")
    return config


def load_tokenizer(folder: str, trust_remote_code: bool = False) -> Any:
    # Otherwise Mistral's models lose their chat template wherever vLLM has installed mistral_common.
    return _load(transformers.AutoTokenizer, folder, trust_remote_code, mistral_format=False)


def load_model(folder: str, dtype: torch.dtype | str, trust_remote_code: bool = False) -> Any:
    """The model on the CPU, without dropout: it would make the trainer disagree with the sampler."""
    transformers.utils.logging.disable_progress_bar()
    text_config = load_model_config(folder, trust_remote_code).get_text_config()
    caps_scores = getattr(text_config, "attn_logit_softcapping", None)  # which fused attention leaves out
    model, report = _load(
        transformers.AutoModelForCausalLM,
        folder,
        trust_remote_code,
        dtype=dtype,
        attn_implementation="eager" if caps_scores else None,
        use_safetensors=True,  # the other format is a pickle
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        # transformers fills these at random, and differently in each process.
        raise ConfigError(
            f"{folder} has no weights for {', '.join(missing[:3])}. Use a causal language model."
        )
    return model.eval()


def load_skeleton(folder: str, trust_remote_code: bool = False) -> Any:
    """The model's names and shapes, with no memory behind them."""
    config = load_model_config(folder, trust_remote_code)
    with _building, torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers, tied ones once: what a weight version covers."""
    first_names: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


def as_stored(model: Any, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """A weight as a model's files hold it. Loading renames some, and stacks a mixture's experts."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, {name: tensor})


def supports_prefix_tree(config: Any) -> bool:
    """Whether the fast paths apply: a known family, with full attention and fixed rotary frequencies."""
    return (
        config.model_type in TUNED_FAMILIES
        and config.hidden_act == "silu"
        and "sliding_attention" not in (getattr(config, "layer_types", None) or ())
        and config.rope_parameters["rope_type"] in ("default", "linear", "llama3", "yarn")
    )


def check_tensor_parallel(config: Any, size: int, key: str) -> None:
    if size == 1:
        return
    if not supports_prefix_tree(config):
        raise ConfigError(f"{key} is {size}, but only Llama, Qwen2 and Qwen3 models can be split. Use 1.")
    heads, width = config.num_key_value_heads, config.intermediate_size
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and width % n == 0]
    if size not in sizes:
        raise ConfigError(
            f"{key} is {size}, but it must divide the model's {heads} key-value heads and "
            f"MLP width of {width}. Use one of {sizes}."
        )


def context_length(config: Any, limit: int | None = None) -> int:
    """The most tokens in a sequence: the model's own bound, or `limit` if that is lower."""
    own = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(filter(None, (own, limit)), default=2**20)


def eos_token_ids(folder: str, config: Any, tokenizer: Any) -> frozenset[int]:
    """Chat models often have several, and the three places that name them disagree."""
    sources = [config.get_text_config(), tokenizer]
    if Path(folder, "generation_config.json").exists():
        sources.append(transformers.GenerationConfig.from_pretrained(folder))
    found = [getattr(source, "eos_token_id", None) for source in sources]
    return frozenset(i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids]))


def _load(kind: Any, folder: str, trust_remote_code: bool, **options: Any) -> Any:
    try:
        with _building:
            return kind.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Can't load the model in {folder}: {error}") from error
