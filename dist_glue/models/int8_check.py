"""Whether a backbone is faster in int8, and keeps its outputs there."""

import numpy as np
import torch

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.models.backbone import Backbone
from dist_glue.models.device_profiles import has_slow_matmuls
from dist_glue.models.int8_format import has_int8_kernels
from dist_glue.models.pooled_outputs import build_streamed_model, pack_rows
from dist_glue.models.weights import Weights

MIN_HIDDEN_SIZE = 768  # in a narrower backbone, quantizing the activations takes most of the gain
ROW_COUNT, MAX_LENGTH = 12, 48
MAX_ERROR = 0.15


def is_int8_faster(backbone: Backbone, device: torch.device) -> bool:
    """By the device's features, not by a timing, so that a command always makes the same choice."""
    return has_int8_kernels(device) and has_slow_matmuls(device) and backbone.hidden_size >= MIN_HIDDEN_SIZE


@torch.no_grad()
def compute_int8_error(weights: Weights, dataset: TokenizedDataset) -> float:
    """Return how far int8 moves the head's input, relative to its spread over the rows, which is what a head reads."""
    device, head = torch.device("cpu"), weights.backbone.language_head
    batch = pack_rows(dataset, np.argsort(-dataset.lengths, kind="stable"), device)
    output_prefix = torch.tensor([head.start_token_id if head else 0])
    expected, actual = (
        build_streamed_model(weights, device, uses_int8)([batch], output_prefix) for uses_int8 in (False, True)
    )
    return ((actual - expected).norm() / (expected - expected.mean(0)).norm()).item()
