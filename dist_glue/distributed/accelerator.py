"""Accelerate's process state, and the DeepSpeed engines that it builds. Its private names are used only here."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import patch_environment
from torch import nn
from transformers.integrations import deepspeed as transformers_deepspeed

from dist_glue.errors import UserError

# Each Accelerator would repeat a warning about the version of the Linux kernel.
logging.getLogger("accelerate.utils.other").addFilter(lambda record: record.funcName != "check_os_kernel")


def create_process_state(device: torch.device, backend: str) -> PartialState:
    """Call after `init_process_group`. Without `backend`, Accelerate would count one process on CPUs."""
    with _isolate_global_state({}), patch_environment(ACCELERATE_TORCH_DEVICE=device):
        try:
            return PartialState(backend=backend)
        except (ImportError, NotImplementedError) as error:  # enable_cpu_affinity without NVML; an old RTX 40 driver
            raise UserError(f"accelerate: {error}") from None


def prepare_engine(
    process_state: PartialState, config: dict[str, Any], module: nn.Module, *optimizers: torch.optim.Optimizer
) -> Any:
    """Return the DeepSpeed engine for `module`. An Accelerator serves one engine, so each call creates one."""
    with use_process_state(process_state):
        plugin = DeepSpeedPlugin(
            hf_ds_config=config, gradient_clipping=config["gradient_clipping"], zero3_init_flag=False
        )
        # Our layers cast their inputs. DeepSpeed's bf16 mode would also cast the trainable weights.
        prepared = Accelerator(deepspeed_plugin=plugin, mixed_precision="no").prepare(module, *optimizers)
    return prepared[0] if optimizers else prepared


def use_process_state(process_state: PartialState) -> AbstractContextManager:
    """For Accelerate's functions that read its global state."""
    return _isolate_global_state(vars(process_state))


@contextmanager
def _isolate_global_state(process_state: dict[str, Any]) -> Iterator[None]:
    """Replace the singletons, so that neither another stage's engine nor the caller's Accelerator is affected."""
    replacements: list[tuple[Any, str, Any]] = [
        (PartialState, "_shared_state", process_state),
        (AcceleratorState, "_shared_state", {}),
        (GradientState, "_shared_state", {}),
        (transformers_deepspeed, "_hf_deepspeed_config_weak_ref", None),  # at stage 3, from_pretrained would shard
    ]
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in replacements]
    try:
        for owner, name, value in replacements:
            setattr(owner, name, value)
        with patch_environment(
            ACCELERATE_USE_DEEPSPEED="false",  # Accelerator sets it
            ACCELERATE_USE_CPU="false",  # with it, Accelerator would replace DeepSpeed by DDP
            ACCELERATE_CONFIG_DS_FIELDS="",  # these are already merged into `config`
            ACCELERATE_GRADIENT_ACCUMULATION_STEPS="1",
        ):
            yield
    finally:
        for owner, name, value in originals:
            setattr(owner, name, value)
