"""A streamed backbone computes what a resident one does, from one block's weights at a time."""

import weakref

import pytest
import torch
from support.networks import load_pretrained, pack_rows
from support.tiny_backbones import FAMILIES

from dist_glue.models.factory import LayerFactory
from dist_glue.models.streaming import StreamedWeightProvider
from dist_glue.models.weight_formats import WEIGHT_FORMATS, WeightFormat
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weight_provider import WeightProvider

ROWS = [[5, 9, 7, 7, 11, 4, 2], [6, 5, 2], [8]]


def run_both_passes(model_directory, provider, bits=16, checkpointing=False):
    """Return the model, its output with dropout, and the gradient of the token embeddings."""
    pretrained = load_pretrained(model_directory)
    factory = LayerFactory(WeightLoader(pretrained, WEIGHT_FORMATS[bits], provider=provider))
    model, embeddings = pretrained.backbone.build_model(factory, 0.1, checkpointing), []

    def require_gradient(states, layout):
        embeddings.append(states.detach().requires_grad_())
        return embeddings[0], layout

    torch.manual_seed(0)
    output = model([pack_rows(ROWS)], torch.tensor([0]), embedding_hook=require_gradient)
    (output * torch.randn_like(output)).sum().backward()
    return model, output, embeddings[0].grad


@pytest.mark.parametrize(("family", "bits"), [*((family, 16) for family in ("t5", *FAMILIES)), ("t5", 8), ("gpt2", 8)])
def test_streamed_and_recomputed_passes_equal_resident_ones(tiny_v11_model, create_tiny_backbone, family, bits):
    directory = tiny_v11_model if family == "t5" else create_tiny_backbone(family)
    _, expected_output, expected_gradient = run_both_passes(directory, WeightProvider(), bits)
    model, output, gradient = run_both_passes(directory, StreamedWeightProvider(), bits, checkpointing=True)
    assert torch.equal(output, expected_output) and torch.equal(gradient, expected_gradient) and gradient.any()
    resident_matrices = [name for name, parameter in model.named_parameters() if parameter.dim() > 1]
    assert all(name.startswith("input_layer.") or "position_bias" in name for name in resident_matrices)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_one_block_is_in_memory_at_a_time(tiny_model, monkeypatch, checkpointing):
    load_matrix, live_matrices, live_block_counts = WeightLoader.load_matrix, weakref.WeakValueDictionary(), []

    def record_load(loader, name):
        stored = load_matrix(loader, name)
        if "relative_attention_bias" not in name:
            live_matrices[name] = stored.values
            live_block_counts.append(len({name.partition(".layer.")[0] for name in live_matrices}))
        return stored

    monkeypatch.setattr(WeightLoader, "load_matrix", record_load)
    run_both_passes(tiny_model, StreamedWeightProvider(), checkpointing=checkpointing)
    # Three encoder blocks of six matrices, and three decoder blocks of eight, as one position needs no q or k.
    assert set(live_block_counts) == {1} and 42 < len(live_block_counts) <= 2 * 42


def test_recomputation_skips_last_matmul_of_t5_block(tiny_model, monkeypatch):
    matmul, calls = WeightFormat.matmul, []
    monkeypatch.setattr(WeightFormat, "matmul", lambda *arguments: (calls.append(None), matmul(*arguments))[1])
    run_both_passes(tiny_model, WeightProvider())
    forward_count = len(calls)
    run_both_passes(tiny_model, WeightProvider(), checkpointing=True)
    assert len(calls) == 3 * forward_count - 6
