"""A rough account of the memory that each process of a run needs. docs/scaling.md explains the terms."""

import torch

from forge.harness.config import RunConfig
from forge.models.loading import compute_dtype, load_skeleton, supports_prefix_tree
from forge.models.resolve import resolve_model

_LIBRARIES = 0.5e9


def estimate_memory(config: RunConfig, prompt_tokens: int) -> dict[str, float]:
    """Bytes for one rank of each mesh, on its GPU if it has one."""
    trainer, args, meshes = config.trainer, config.policy.engine_args, config.meshes
    model = load_skeleton(resolve_model(trainer.initial_model, weights=False), trainer.trust_remote_code)
    shape = model.config.get_text_config()
    weights, layers, width = model.num_parameters(), shape.num_hidden_layers, shape.hidden_size
    new_tokens = config.policy.sampling_params.max_tokens

    def itemsize(dtype: str, mesh: str) -> int:
        on_gpu = meshes[mesh].with_gpus and dtype == "auto"  # this machine may have no GPU to ask
        return 2 if on_gpu else compute_dtype(dtype, torch.device("cpu")).itemsize

    heads = getattr(shape, "num_key_value_heads", None) or shape.num_attention_heads
    channels = getattr(shape, "head_dim", None) or width // shape.num_attention_heads
    prompts = config.prompts_per_step * (config.max_policy_age + 1) / meshes["policy"].num_replicas
    cached = prompts * (prompt_tokens + config.group_size * new_tokens) * 2 * layers * heads * channels
    sampling = itemsize(args.dtype, "policy") / args.tensor_parallel_size
    sizes = {"policy": weights * sampling + min(cached * sampling, args.kv_cache_memory_bytes)}

    size, ranks = itemsize(trainer.dtype, "trainer"), meshes["trainer"].world_size
    if trainer.lora:
        state = weights * (size if ranks == 1 else 4)
    else:  # masters, gradients and two moments in fp32, and on one rank a copy to compute with
        state = weights * (16 + (size if ranks == 1 and size < 4 else 0))
    per_layer = 12 * width + 2 * (getattr(shape, "intermediate_size", None) or 4 * width)
    kept = layers * width + per_layer if trainer.parallelism.activation_checkpointing else layers * per_layer
    tokens = max(trainer.micro_batch_tokens, prompt_tokens + new_tokens)
    logits = (
        0 if supports_prefix_tree(model.config) else tokens * shape.vocab_size * (size + 12)
    )  # and three fp32 copies
    sizes["trainer"] = state / ranks + tokens * kept * size + logits
    if "reference" in meshes:
        sizes["reference"] = (weights / meshes["reference"].world_size + tokens * per_layer) * size
    return {name: size + _LIBRARIES for name, size in sizes.items()}
