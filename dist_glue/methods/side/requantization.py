"""GNP-IQ: a random fraction of the backbone's rows gets trained Gaussian noise, and is quantized again.

The noise's mean and standard deviation are trained for each matrix on the task's loss, by straight-through rounding.
Both are in units of a row's quantization step, so one learning rate suits matrices of any scale.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import xxhash
from torch import Tensor, nn

from dist_glue.data.packing import PackedBatch
from dist_glue.features.taps import FeatureConfig, compute_features
from dist_glue.methods.base import BuildContext, Network
from dist_glue.models.backbone import Backbone
from dist_glue.models.factory import LayerFactory
from dist_glue.models.layers import cast_to_compute_dtype
from dist_glue.models.linear import Linear
from dist_glue.models.weight_formats import MatmulMode, get_right_operand
from dist_glue.models.weight_keys import get_weight_key
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weight_patches import PATCH_SCHEMA, WeightPatch, create_patch, get_patched_rows

INITIAL_STD = 0.25
LEARNING_RATE = 0.02
STEP_COUNT, BATCH_SIZE, MAX_TOKENS = 4, 8, 512


class NoiseSampler:
    """Rows and noise are sampled again from the seed on each use, so that no float copy of the weights is kept."""

    def __init__(self, weight_loader: WeightLoader, row_fraction: float) -> None:
        self.weight_loader, self.row_fraction = weight_loader, row_fraction
        self.seed = int(torch.randint(2**31, ()))

    def sample_noisy_rows(self, name: str, noise_parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row indices, and those rows of the pretrained matrix with the noise added."""
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode(), self.seed))
        weights, device = self.weight_loader.weights, noise_parameters.device
        row_count, column_count = weights.tensor_shapes[name]
        indices = torch.randperm(row_count, generator=generator)[: max(1, round(self.row_fraction * row_count))]
        unit_noise = torch.randn(len(indices), column_count, generator=generator).to(device)
        rows = weights.load_rows(name, indices).to(device)
        noise = noise_parameters[0] + (INITIAL_STD + noise_parameters[1]) * unit_noise
        return indices.to(device), rows + self.weight_loader.weight_format.compute_step_size(rows) * noise

    def create_patch(self, name: str, noise_parameters: Tensor) -> WeightPatch:
        loader = self.weight_loader
        indices, noisy_rows = self.sample_noisy_rows(name, noise_parameters)
        stored, requantized = loader.load_matrix(name), loader.weight_format.encode(noisy_rows)
        for key, part in PATCH_SCHEMA.serialize(stored).items():
            part[indices] = PATCH_SCHEMA.serialize(requantized)[key]
        return create_patch(name, torch.cat([get_patched_rows(loader.patch, name), indices]).unique(), stored)


class NoisyLinear(Linear):
    def __init__(self, name: str, sampler: NoiseSampler) -> None:
        super().__init__(name, sampler.weight_loader.provide_matrix(name), sampler.weight_loader.weight_format)
        self.sampler = sampler
        self.noise_parameters = nn.Parameter(torch.zeros(2))  # the mean, and the standard deviation less INITIAL_STD

    def forward(self, x: Tensor, mode: MatmulMode = "linear") -> Tensor:
        x = cast_to_compute_dtype(x)
        indices, rows = self.sampler.sample_noisy_rows(self.tensor_name, self.noise_parameters)
        rounded = rows + (self.weight_format.fake_quantize(rows.detach()) - rows.detach())
        weight = self.weight_format.dequantize(self.stored_weight).to(x.dtype)
        return x @ get_right_operand(weight.index_copy_(0, indices, rounded.to(x.dtype)), x, mode)


class NoisyLayerFactory(LayerFactory):
    def __init__(self, sampler: NoiseSampler) -> None:
        super().__init__(sampler.weight_loader)
        self.sampler = sampler

    def create_linear(self, name: str) -> nn.Module:
        return NoisyLinear(name, self.sampler)


class NoiseNetwork(Network):
    """The backbone followed by the side network. Only the noise parameters are trainable."""

    def __init__(
        self, context: BuildContext, factory: LayerFactory, side_network: Network, feature_config: FeatureConfig
    ) -> None:
        super().__init__(context, trains_head=False)
        del self.head  # the side network has its own
        self.model = context.backbone.build_model(factory, 0.0, checkpointing=True)
        self.side_network, self.feature_config = side_network, feature_config

    def forward(self, batch: PackedBatch) -> Tensor:
        return self.side_network(compute_features(self.model, batch, self.output_prefix, self.feature_config))


def estimate_fit_bytes(backbone: Backbone) -> int:
    """A recomputed block's fp32 weights, their gradients and its activations, and each block's input and last mask."""
    state_bytes = 5 * backbone.hidden_size * backbone.stacks[0].num_layers
    return 6 * backbone.max_block_parameter_count + MAX_TOKENS * (backbone.block_activation_bytes + state_bytes)


def requantize_backbone(
    context: BuildContext,
    build_side_network: Callable[[BuildContext, LayerFactory], Network],
    trained_weights: dict[str, Tensor],
    feature_config: FeatureConfig,
    row_fraction: float,
) -> WeightPatch:
    assert context.fit is not None
    sampler = NoiseSampler(context.weight_loader, row_fraction)
    factory = NoisyLayerFactory(sampler)
    side_network = build_side_network(replace(context, dropout_p=0.0, backbone_dropout_p=0.0), factory)
    for path, tensor in (*side_network.named_parameters(), *side_network.named_buffers()):
        if (key := get_weight_key(side_network, path)) in trained_weights:
            tensor.requires_grad_(False).copy_(trained_weights[key])
    network = NoiseNetwork(context, factory, side_network, feature_config)
    name_by_key = {
        get_weight_key(network, f"{path}.noise_parameters"): layer.tensor_name
        for path, layer in network.named_modules()
        if isinstance(layer, NoisyLinear)
    }
    fitted = context.fit(network, partial(torch.optim.Adam, lr=LEARNING_RATE), STEP_COUNT, BATCH_SIZE, MAX_TOKENS)
    # A block that the side network copies occurs twice, and only one of the two gets a gradient.
    parameters_by_name: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))
    for key, values in fitted.items():
        parameters_by_name[name_by_key[key]] += values
    patch: WeightPatch = {}
    for name, noise_parameters in parameters_by_name.items():
        patch |= sampler.create_patch(name, noise_parameters)
    return patch
