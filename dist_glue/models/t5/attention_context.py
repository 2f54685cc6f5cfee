"""T5's relative position bias and attention masks, which all blocks of a stack share."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dist_glue.data.packing import SequenceLayout
from dist_glue.models.backbone import AttentionContextBuilder
from dist_glue.models.factory import LayerFactory
from dist_glue.models.layers import cast_to_compute_dtype
from dist_glue.models.t5.config import T5ModelConfig, get_position_bias_name
from dist_glue.utils.schema import Schema


@dataclass(frozen=True)
class AttentionContext:
    """Each list has an entry for each attention bucket. Only the encoder has a `layout`."""

    biases: list[Tensor]  # added to self-attention's scores: the position bias, and -inf at masked positions
    layout: SequenceLayout | None = None
    encoder_outputs: list[Tensor] = field(default_factory=list)  # [rows, length, hidden_size]
    encoder_biases: list[Tensor] = field(default_factory=list)  # added to cross-attention's scores: 0 or -inf


class RelativePositionBias(AttentionContextBuilder):
    weight_schema = Schema(("table", "embedding"))

    def __init__(self, config: T5ModelConfig, factory: LayerFactory, stack_name: str) -> None:
        super().__init__()
        self.config, self.embedding = config, factory.create_embedding(get_position_bias_name(stack_name))

    def create_context(
        self, hidden_states: Tensor, layout: SequenceLayout, previous_output: Tensor | None
    ) -> AttentionContext:
        if previous_output is None:
            return self.create_encoder_context(layout)
        return self.create_decoder_context(hidden_states.shape[1], [previous_output], [layout])

    def create_encoder_context(self, layout: SequenceLayout) -> AttentionContext:
        bias = self._compute_bias(layout.shape.max_length, layout.device, is_bidirectional=True)
        biases = [
            torch.where(mask[:, None, None], bias[..., : mask.shape[1], : mask.shape[1]], -math.inf)
            for mask in layout.attention_masks
        ]
        return AttentionContext(biases, layout)

    def create_decoder_context(
        self, length: int, encoder_outputs: list[Tensor], layouts: list[SequenceLayout]
    ) -> AttentionContext:
        """Empties `encoder_outputs`, so that each batch's packed output is freed once it is padded."""
        padded = [bucket for layout in layouts for bucket in layout.pad(cast_to_compute_dtype(encoder_outputs.pop(0)))]
        masks = [mask for layout in layouts for mask in layout.attention_masks]
        encoder_biases = [mask[:, None, None].to(padded[0].dtype).log() for mask in masks]
        if length == 1:
            return AttentionContext([], None, padded, encoder_biases)
        bias = self._compute_bias(length, layouts[0].device, is_bidirectional=False)
        return AttentionContext([bias + torch.full_like(bias, -math.inf).triu(1)], None, padded, encoder_biases)

    def _compute_bias(self, length: int, device: torch.device, is_bidirectional: bool) -> Tensor:
        relative_position = torch.arange(1 - length, length, device=device)
        bucket_count = self.config.relative_attention_num_buckets // (1 + is_bidirectional)
        distance = relative_position.abs() if is_bidirectional else (-relative_position).clamp_min(0)
        max_exact, max_distance = bucket_count // 2, self.config.relative_attention_max_distance
        log_fraction = (distance.clamp_min(1).double() / max_exact).log() / math.log(max_distance / max_exact)
        log_bucket = (max_exact + (log_fraction * (bucket_count - max_exact) + 1e-6).long()).clamp_max(bucket_count - 1)
        buckets = torch.where(distance < max_exact, distance, log_bucket)
        buckets = buckets + is_bidirectional * bucket_count * (relative_position > 0)
        bias_by_distance = cast_to_compute_dtype(self.embedding(buckets)).T
        if torch.compiler.is_exporting():  # `unfold` takes no symbolic size
            positions = torch.arange(length, device=device)
            return bias_by_distance[None, :, positions - positions[:, None] + length - 1]
        return bias_by_distance.unfold(1, length, 1).flip(1)[None].contiguous()
