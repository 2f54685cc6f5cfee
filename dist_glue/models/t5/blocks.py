"""T5's blocks. The encoder runs on packed tokens, and the decoder on one or two positions of each row."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_glue.data.packing import concatenate
from dist_glue.models.backbone import Block, keep_saved_tensors
from dist_glue.models.device_profiles import get_device_profile
from dist_glue.models.factory import LayerFactory
from dist_glue.models.kernels import apply_dropout, apply_relu, compute_matmul_attention
from dist_glue.models.layers import cast_to_compute_dtype
from dist_glue.models.linear import apply_linears
from dist_glue.models.sparse_feed_forward import apply_sparse_feed_forward
from dist_glue.models.t5.attention_context import AttentionContext
from dist_glue.models.t5.config import Sublayer, T5ModelConfig
from dist_glue.utils.schema import Schema

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": apply_relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Attention(nn.Module):
    weight_schema = Schema("q", "k", "v", "o")

    def __init__(self, config: T5ModelConfig, factory: LayerFactory, sublayer: Sublayer, dropout_p: float) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = map(factory.create_linear, (*sublayer.input_names, sublayer.output_name))
        self.num_heads, self.dropout_p = config.num_heads, dropout_p


class SelfAttention(Attention):
    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        layout, dropout_p = context.layout, self.dropout_p * self.training
        if layout is None and x.shape[1] == 1:
            return self.o(self.v(x))  # a single position attends only to itself
        qkv = apply_linears([self.q, self.k, self.v], x).unflatten(-1, (3, self.num_heads, -1)).unbind(-3)
        buckets = zip(*map(layout.pad, qkv), strict=True) if layout else [qkv]
        # The decoder's two positions are too few for a fused kernel's tiles.
        kernel = get_device_profile(x.device).attention if layout else compute_matmul_attention
        outputs = [
            kernel(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, dropout_p).transpose(1, 2)
            for (q, k, v), bias in zip(buckets, context.biases, strict=True)
        ]
        return self.o((layout.unpad(outputs) if layout else outputs[0]).flatten(-2))


class CrossAttention(Attention):
    """q·(Wk m) = (Wkᵀ q)·m and Σ p (Wv m) = Wv Σ p m, so `k` and `v` are applied once for each row, not each token."""

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        (row_count, length, hidden_size), num_heads = x.shape, self.num_heads
        queries = self.q(x).view(row_count * length, num_heads, -1).transpose(0, 1)
        queries = self.k(queries, "keys").transpose(0, 1).reshape(row_count, 1, length * num_heads, hidden_size)
        bucket_sizes = [bias.shape[0] for bias in context.encoder_biases]
        buckets = queries.split(bucket_sizes) if len(bucket_sizes) > 1 else [queries]
        pooled = [
            compute_matmul_attention(bucket, encoded[:, None], encoded[:, None], bias, self.dropout_p * self.training)
            for bucket, encoded, bias in zip(buckets, context.encoder_outputs, context.encoder_biases, strict=True)
        ]
        values = self.v(concatenate(pooled).view(row_count * length, num_heads, hidden_size).transpose(0, 1), "values")
        return self.o(values.transpose(0, 1).reshape(row_count, length, -1))


class FeedForward(nn.Module):
    weight_schema = Schema("wi", "gate", "wo")

    def __init__(self, config: T5ModelConfig, factory: LayerFactory, sublayer: Sublayer, dropout_p: float) -> None:
        super().__init__()
        self.wi = factory.create_linear(sublayer.input_names[0])
        self.gate = factory.create_linear(sublayer.input_names[1]) if config.is_gated else None
        self.wo = factory.create_linear(sublayer.output_name)
        self.activation, self.dropout_p = ACTIVATIONS[config.activation], dropout_p
        self.skips_zeros = (
            factory.weight_loader.skips_zeros and sublayer.output_name in factory.backbone.sparse_input_names
        )

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        intermediate = self.wi(x)
        if self.skips_zeros and not torch.compiler.is_exporting():
            output = apply_sparse_feed_forward(self.wi, self.wo, x, intermediate, self.dropout_p * self.training)
            if output is not None:
                return output
        intermediate = self.activation(intermediate)
        if self.gate:
            intermediate = intermediate * self.gate(x)
        return self.wo(apply_dropout(intermediate, self.dropout_p, self.training))


def _get_sublayer_class(sublayer: Sublayer) -> type[Attention | FeedForward]:
    if not sublayer.is_attention:
        return FeedForward
    return CrossAttention if sublayer.encoder_input_names else SelfAttention


class T5Block(Block):
    weight_schema = Schema("norms", ("bodies", "sublayers"))

    def __init__(
        self, config: T5ModelConfig, factory: LayerFactory, stack_name: str, index: int, dropout_p: float
    ) -> None:
        super().__init__()
        sublayers = config.list_sublayers(stack_name, index)
        self.norms = nn.ModuleList(factory.create_norm(sublayer.norm_name) for sublayer in sublayers)
        self.sublayers = nn.ModuleList(
            _get_sublayer_class(sublayer)(config, factory, sublayer, dropout_p) for sublayer in sublayers
        )
        self.dropout_p = dropout_p

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        for norm, sublayer in zip(self.norms, self.sublayers, strict=True):
            output = sublayer(cast_to_compute_dtype(norm(x)), context)
            # With the last mask kept, recomputation ends before the last matmul, which is a third of the block's work.
            with keep_saved_tensors() if self.training and sublayer is self.sublayers[-1] else nullcontext():
                x = x + apply_dropout(output, self.dropout_p, self.training)
            del output
        return x
