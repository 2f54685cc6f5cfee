"""Runs a pretrained model on a few rows, with its weights streamed."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from dist_glue.data.batch_shapes import compute_exact_shape
from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.packing import PackedBatch, SequenceLayout, concatenate_ranges
from dist_glue.data.sampler import split_by_token_budget
from dist_glue.models.backbone import BackboneModel
from dist_glue.models.factory import LayerFactory
from dist_glue.models.layers import enable_autocast
from dist_glue.models.streaming import create_local_provider
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weights import Weights

# Small, so that these passes take less memory than any job on the same backbone. Each window reads all the weights.
MAX_TOKENS, WINDOW_TOKENS = 256, 2048


class _FirstStackFinished(Exception):
    pass


def build_streamed_model(weights: Weights, device: torch.device, uses_int8: bool = False) -> BackboneModel:
    provider = create_local_provider(device, streams_backbone=True)
    factory = LayerFactory(WeightLoader.create(weights, 16, uses_int8, {}, provider))
    return weights.backbone.build_model(factory, dropout_p=0.0).eval()


def pack_rows(dataset: TokenizedDataset, rows: np.ndarray, device: torch.device) -> PackedBatch:
    lengths = dataset.lengths[rows]
    input_ids = torch.from_numpy(dataset.input_ids[concatenate_ranges(dataset.starts[rows], lengths)])
    layout = SequenceLayout(torch.from_numpy(lengths).to(device), compute_exact_shape(lengths))
    return PackedBatch(input_ids.to(device, torch.long), layout)


@torch.no_grad()
def compute_pooled_outputs(
    weights: Weights, dataset: TokenizedDataset, device: torch.device, compute_dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return the first stack's pooled output for each row: [rows, hidden_size]."""
    backbone, stack = weights.backbone, weights.backbone.stacks[0]
    model = build_streamed_model(weights, device)
    final_norm = backbone.build_final_norm(LayerFactory(WeightLoader(weights)), stack.name).to(device)
    outputs, last_states = torch.zeros(len(dataset), backbone.hidden_size), []

    def stop_after_last_block(stack_name: str, block_index: int, states: list[Tensor]) -> None:
        if block_index == stack.num_layers - 1:
            last_states.extend(states)
            raise _FirstStackFinished

    windows = split_by_token_budget(np.arange(len(dataset)), dataset.lengths, WINDOW_TOKENS) if len(dataset) else []
    for window in windows:
        row_groups = split_by_token_budget(window, dataset.lengths, MAX_TOKENS)
        batches = [pack_rows(dataset, rows, device) for rows in row_groups]
        with suppress(_FirstStackFinished), enable_autocast(compute_dtype, device):
            model(batches, batches[0].input_ids[:1], stop_after_last_block)
        for rows, batch in zip(row_groups, batches, strict=True):
            outputs[rows] = backbone.pool_tokens(final_norm(last_states.pop(0)), batch.layout)[:, 0].cpu()
    return outputs
