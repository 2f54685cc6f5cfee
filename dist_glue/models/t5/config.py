"""A T5's dimensions, and the names and shapes of its tensors."""

from dataclasses import dataclass
from typing import Any

from dist_glue.utils.schema import Schema

ENCODER, DECODER = "encoder", "decoder"
EMBEDDING, HEAD = "shared", "lm_head"
T5_CONFIG_SCHEMA = Schema(
    ("vocabulary", "vocab_size"),
    ("width", "hidden_size"),
    ("heads", "num_heads"),
    ("head_width", "head_dim"),
    ("hidden", "intermediate_size"),
    ("encoder_depth", "num_encoder_layers"),
    ("decoder_depth", "num_decoder_layers"),
    ("position_buckets", "relative_attention_num_buckets"),
    ("max_distance", "relative_attention_max_distance"),
    ("norm_epsilon", "layer_norm_epsilon"),
    "activation",
    ("gated", "is_gated"),
    ("scaled_output", "scale_decoder_outputs"),
    ("start_token", "decoder_start_token_id"),
)


@dataclass(frozen=True)
class T5ModelConfig:
    vocab_size: int
    hidden_size: int
    num_heads: int
    head_dim: int
    intermediate_size: int
    num_encoder_layers: int
    num_decoder_layers: int
    relative_attention_num_buckets: int
    relative_attention_max_distance: int
    layer_norm_epsilon: float
    activation: str
    is_gated: bool
    scale_decoder_outputs: bool  # True for the original T5; v1.1 and Flan-T5 have an untied head instead
    decoder_start_token_id: int

    @classmethod
    def from_config(cls, config: Any) -> "T5ModelConfig":
        """`config` is transformers' `T5Config`."""
        return cls(
            config.vocab_size,
            config.d_model,
            config.num_heads,
            config.d_kv,
            config.d_ff,
            config.num_layers,
            config.num_decoder_layers,
            config.relative_attention_num_buckets,
            config.relative_attention_max_distance,
            config.layer_norm_epsilon,
            config.dense_act_fn,
            config.is_gated_act,
            config.scale_decoder_outputs,
            getattr(config, "decoder_start_token_id", None) or config.pad_token_id,
        )

    @property
    def num_layers_by_stack(self) -> dict[str, int]:
        return {ENCODER: self.num_encoder_layers, DECODER: self.num_decoder_layers}

    @property
    def feed_forward_input_names(self) -> tuple[str, ...]:
        return ("wi_0", "wi_1") if self.is_gated else ("wi",)

    def list_sublayers(self, stack_name: str, block_index: int) -> list["Sublayer"]:
        module_names = ["SelfAttention", *["EncDecAttention"] * (stack_name == DECODER), "DenseReluDense"]
        sublayers = []
        for index, module_name in enumerate(module_names):
            prefix = f"{stack_name}.block.{block_index}.layer.{index}"
            is_attention = module_name.endswith("Attention")
            inputs, output = (("q", "k", "v"), "o") if is_attention else (self.feed_forward_input_names, "wo")
            input_names = tuple(f"{prefix}.{module_name}.{name}" for name in inputs)
            sublayers.append(
                Sublayer(
                    norm_name=f"{prefix}.layer_norm",
                    input_names=input_names,
                    output_name=f"{prefix}.{module_name}.{output}",
                    is_attention=is_attention,
                    encoder_input_names=input_names[1:] if module_name == "EncDecAttention" else (),
                )
            )
        return sublayers

    def compute_tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, self.hidden_size)}
        for stack_name, num_layers in self.num_layers_by_stack.items():
            shapes[get_position_bias_name(stack_name)] = (self.relative_attention_num_buckets, self.num_heads)
            for block_index in range(num_layers):
                for sublayer in self.list_sublayers(stack_name, block_index):
                    inner_size = self.num_heads * self.head_dim if sublayer.is_attention else self.intermediate_size
                    shapes[sublayer.norm_name] = (self.hidden_size,)
                    shapes |= dict.fromkeys(sublayer.input_names, (inner_size, self.hidden_size))
                    shapes[sublayer.output_name] = (self.hidden_size, inner_size)
            shapes[get_final_norm_name(stack_name)] = (self.hidden_size,)
        return shapes


@dataclass(frozen=True)
class Sublayer:
    """The tensor names of an attention or feed-forward sublayer."""

    norm_name: str
    input_names: tuple[str, ...]
    output_name: str
    is_attention: bool
    encoder_input_names: tuple[str, ...]  # those of `input_names` that project the encoder's output


def get_position_bias_name(stack_name: str) -> str:
    return f"{stack_name}.block.0.layer.0.SelfAttention.relative_attention_bias"


def get_final_norm_name(stack_name: str) -> str:
    return f"{stack_name}.final_layer_norm"
