"""Collates rows of a tokenized dataset into the fixed-shape tensors that an executor takes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.packing import PackedBatch, SequenceLayout, concatenate_ranges
from dist_glue.features.buffer import PADDING_OFFSET
from dist_glue.models.device_profiles import DeviceProfile
from dist_glue.runtime.executors import BatchInputs


@dataclass(frozen=True)
class Collator:
    profile: DeviceProfile
    added_token_count: int = 0  # that the network prepends to each row

    def collate_batch(
        self, dataset: TokenizedDataset, rows: np.ndarray, offsets: np.ndarray | None = None, with_ids: bool = True
    ) -> BatchInputs:
        """Return host tensors. `offsets` has the position in the feature buffer of each row of `dataset`.

        Padding rows have one token. A rank without rows runs one of them, to join the collectives.
        """
        lengths = dataset.lengths[rows]
        shape = self.profile.compute_shape(lengths if len(rows) else np.ones(1, np.int64), self.added_token_count)
        tensors = {"lengths": _pad_to_length(lengths, shape.row_count, 1)}
        if with_ids:
            input_ids = dataset.input_ids[concatenate_ranges(dataset.starts[rows], lengths)]
            tensors["input_ids"] = _pad_to_length(input_ids, shape.token_count)
        if offsets is not None:
            tensors["offsets"] = _pad_to_length(offsets[rows], shape.row_count, PADDING_OFFSET)
        return BatchInputs(shape, tensors)


def create_layout(inputs: BatchInputs) -> SequenceLayout:
    return SequenceLayout(inputs.tensors["lengths"], inputs.shape)


def create_packed_batch(inputs: BatchInputs) -> PackedBatch:
    return PackedBatch(inputs.tensors["input_ids"], create_layout(inputs))


def _pad_to_length(values: np.ndarray, length: int, fill_value: int = 0) -> Tensor:
    padded = np.full(length, fill_value, np.int64)
    padded[: len(values)] = values
    return torch.from_numpy(padded)
