"""The defaults that depend on the device, and the devices that are rejected."""

import pytest
import torch

from dist_glue.errors import UserError
from dist_glue.models.loading import PretrainedWeights
from dist_glue.runtime import hardware

GIB = 2**30
GPU = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def large_backbone():
    return PretrainedWeights("google-t5/t5-large").backbone  # only its config.json is fetched


def test_token_budget_depends_on_device_memory(large_backbone):
    budgets = [hardware.compute_token_budget(large_backbone, False, size and size * GIB) for size in (None, 8, 80)]
    assert budgets == [2048, 1618, 8192]


def test_emulated_bf16_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    assert hardware.resolve_compute_dtype("auto", GPU) == torch.float32
    with pytest.raises(UserError, match="Tesla T4 has no bf16 units"):
        hardware.resolve_compute_dtype("bf16", GPU)


def test_gpu_older_than_torch_build_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    hardware.check_gpu_architecture(GPU)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    with pytest.raises(UserError, match=r"V100 has compute capability 7\.0, but torch .* needs 7\.5"):
        hardware.check_gpu_architecture(GPU)
