"""A transformers model without weights: its parameters are on the meta device, and its buffers are computed."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import nn


def create_skeleton(config: Any, dropout_p: float) -> Any:
    """`dropout_p` replaces each nonzero dropout probability of `config`."""
    config = copy.deepcopy(config)
    for name, value in vars(config).items():
        if isinstance(value, float) and value and ("dropout" in name or "pdrop" in name or name == "layerdrop"):
            setattr(config, name, 0.0 if name == "layerdrop" else float(dropout_p))
    config.use_cache = config.output_attentions = config.output_hidden_states = False
    with torch.device("meta"):
        skeleton = transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    skeleton.initialize_weights()  # computes the buffers, as `from_pretrained` does
    return skeleton


def is_transposed_linear(module: nn.Module) -> bool:
    return type(module) is transformers.Conv1D


def is_within(name: str, module_names: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module_name}.") for module_name in module_names)
