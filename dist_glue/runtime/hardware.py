"""Choices that depend on the device."""

import platform
import re

import torch
import xxhash

from dist_glue.errors import UserError
from dist_glue.models.backbone import Backbone
from dist_glue.models.device_profiles import CPU_PROFILE, GPU_PROFILE

# Stage 3 keeps tensors up to this size unsharded: norms, biases, adapters, LoRA's factors and prompts, no T5 matrix.
MAX_SMALL_TENSOR_SIZE = 110_000
MAX_BUCKET_SIZE = 20_000_000  # elements that DeepSpeed reduces or prefetches at once


def resolve_compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` and `int8` select bf16 where the device has units for it. Elsewhere it is much slower than fp32."""
    if device.type == "cuda":
        has_bf16_units = torch.cuda.is_bf16_supported(including_emulation=False)
        if precision == "bf16" and not has_bf16_units:
            raise UserError(f"--precision bf16: {get_device_name(device)} has no bf16 units. Use fp32 or auto")
    else:
        capabilities = torch.cpu.get_capabilities()
        has_bf16_units = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.bfloat16 if precision == "bf16" or (precision != "fp32" and has_bf16_units) else torch.float32


def get_precision_name(compute_dtype: torch.dtype) -> str:
    return "bf16" if compute_dtype == torch.bfloat16 else "fp32"


def compute_token_budget(backbone: Backbone, is_side_method: bool, gpu_bytes: int | None) -> int:
    """On a GPU: enough tokens to saturate it, or as many as have their activations fit in a third of `gpu_bytes`."""
    if gpu_bytes is None:
        return CPU_PROFILE.max_tokens
    token_level_layer_count = sum(stack.num_layers for stack in backbone.stacks if stack.is_token_level)
    live_block_count = 2 if is_side_method else token_level_layer_count
    token_count = gpu_bytes // 3 // (backbone.block_activation_bytes * live_block_count)
    return max(256, min(token_count, GPU_PROFILE.max_tokens))


def check_gpu_architecture(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    capabilities = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
    if capabilities and major * 10 + minor < min(capabilities):
        raise UserError(
            f"{get_device_name(device)} has compute capability {major}.{minor}, but torch {torch.__version__} needs "
            f"{min(capabilities) / 10} or higher. Install a build of torch for this GPU"
        )


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def seed_generators(device: torch.device, *seed_key: int | str) -> None:
    """Random numbers depend only on `seed_key`, so a checkpoint needs no generator state."""
    seed = xxhash.xxh64_intdigest(repr(seed_key).encode())
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
