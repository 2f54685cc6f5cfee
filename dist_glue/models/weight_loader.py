"""Loads a backbone's matrices in their storage format."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from dist_glue.models.backbone import Backbone
from dist_glue.models.device_profiles import has_slow_matmuls
from dist_glue.models.int8_format import Int8Format
from dist_glue.models.weight_formats import (
    BF16_FORMAT,
    FP32_FORMAT,
    WEIGHT_FORMATS,
    FloatFormat,
    StoredWeight,
    WeightFormat,
)
from dist_glue.models.weight_patches import WeightPatch, apply_patch, get_patched_rows
from dist_glue.models.weight_provider import DeferredWeight, WeightProvider
from dist_glue.models.weights import Weights


@dataclass(frozen=True)
class WeightLoader:
    weights: Weights
    weight_format: WeightFormat = BF16_FORMAT
    patch: WeightPatch = field(default_factory=dict)
    provider: WeightProvider = field(default_factory=WeightProvider)
    linear_format: WeightFormat | None = None  # replaces `weight_format` in dense, whole-matrix matmuls
    skips_zeros: bool = False  # whether feed-forward layers use sparse matmuls after a ReLU

    @classmethod
    def create(
        cls,
        weights: Weights,
        bits: int,
        uses_int8: bool,
        patch: WeightPatch,
        provider: WeightProvider,
        keeps_packed: bool = False,
    ) -> "WeightLoader":
        """`bits` is the value of --backbone-bits."""
        linear_format = Int8Format(keeps_packed) if uses_int8 else None
        return cls(weights, WEIGHT_FORMATS[bits], patch, provider, linear_format, has_slow_matmuls(provider.device))

    def get_linear_loader(self, name: str) -> "WeightLoader":
        """Return the loader of the frozen linear layer `name`."""
        weight_format = self.weight_format
        if name in self.backbone.sparse_input_names:
            if self.skips_zeros and isinstance(weight_format, FloatFormat):
                weight_format = replace(weight_format, is_column_major=True)  # each activation selects a column
        elif name not in self.backbone.per_head_names:
            weight_format = self.linear_format or weight_format
        return replace(self, weight_format=weight_format)

    @property
    def backbone(self) -> Backbone:
        return self.weights.backbone

    @property
    def backbone_bytes(self) -> int:
        """The unsharded frozen backbone, without its head. Norms stay in fp32."""

        def get_format(name: str, shape: tuple[int, ...]) -> WeightFormat:
            if name == self.backbone.embedding_name:
                return self.weight_format
            return self.get_linear_loader(name).weight_format if len(shape) == 2 else FP32_FORMAT

        return sum(get_format(name, shape).count_bytes(shape) for name, shape in self.backbone.tensor_shapes.items())

    def provide_matrix(self, name: str, trainable: bool = False) -> StoredWeight | DeferredWeight:
        """Load the matrix, unless the provider will when it is used."""
        return (None if trainable else self.provider.defer_weight(self, name)) or self.load_matrix(name)

    def load_matrix(self, name: str, output: StoredWeight | None = None) -> StoredWeight:
        """Converted in chunks, so that no fp32 copy of the matrix exists."""
        output = output or self.weight_format.allocate(self.weights.tensor_shapes[name])
        for rows, chunk in self.weights.iterate_chunks(name):
            self.weight_format.encode_into(chunk, output.select_rows(rows))
        return apply_patch(self.patch, name, output)

    def load_rows(self, name: str, indices: Tensor) -> StoredWeight:
        if len(get_patched_rows(self.patch, name)):
            return self.load_matrix(name).select_rows(indices)
        return self.weight_format.encode(self.weights.load_rows(name, indices))
