"""The rows of quantized matrices that requantization has replaced, as flat tensors that can be saved."""

import torch
from torch import Tensor

from dist_glue.models.weight_formats import StoredWeight
from dist_glue.utils.schema import Schema

PATCH_PREFIX = "requantised/"
PATCH_SCHEMA = Schema(("codes", "values"), "scale", ("zero", "zero_point"))

WeightPatch = dict[str, Tensor]


def extract_patch(weights: dict[str, Tensor]) -> WeightPatch:
    return {key: tensor for key, tensor in weights.items() if key.startswith(PATCH_PREFIX)}


def create_patch(name: str, row_indices: Tensor, stored: StoredWeight) -> WeightPatch:
    parts = {"rows": row_indices} | {key: part[row_indices] for key, part in PATCH_SCHEMA.serialize(stored).items()}
    return {f"{PATCH_PREFIX}{name}/{key}": part for key, part in parts.items()}


def get_patched_rows(patch: WeightPatch, name: str) -> Tensor:
    return patch.get(f"{PATCH_PREFIX}{name}/rows", torch.zeros(0, dtype=torch.long))


def apply_patch(patch: WeightPatch, name: str, stored: StoredWeight) -> StoredWeight:
    if len(row_indices := get_patched_rows(patch, name)):
        for key, part in PATCH_SCHEMA.serialize(stored).items():
            part[row_indices] = patch[f"{PATCH_PREFIX}{name}/{key}"]
    return stored
