"""The initial weights of a ladder beside a backbone that can't be pruned."""

import torch
from torch import Tensor

from dist_glue.models.t5.backbone import T5Backbone
from dist_glue.models.t5.config import T5ModelConfig
from dist_glue.models.weights import Weights

HEAD_DIM = 24


class RandomEncoderWeights(Weights):
    """A narrow T5 encoder. No one change of configuration narrows the blocks of every family."""

    def __init__(self, hidden_size: int, num_layers: int) -> None:
        config = T5ModelConfig(
            vocab_size=1,
            hidden_size=hidden_size,
            num_heads=max(1, hidden_size // HEAD_DIM),
            head_dim=min(hidden_size, HEAD_DIM),
            intermediate_size=4 * hidden_size,
            num_encoder_layers=num_layers,
            num_decoder_layers=0,
            relative_attention_num_buckets=32,
            relative_attention_max_distance=128,
            layer_norm_epsilon=1e-6,
            activation="relu",
            is_gated=False,
            scale_decoder_outputs=True,
            decoder_start_token_id=0,
        )
        super().__init__(T5Backbone(config))

    def load_tensor(self, name: str) -> Tensor:
        """Matrices are small, so that each block starts near the identity, and unscaled attention near uniform."""
        shape = self.tensor_shapes[name]
        return torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * 0.3 * shape[1] ** -0.5
