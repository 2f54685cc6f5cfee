"""Creates a backbone's layers from its weights. A method changes the backbone by overriding what is created."""

from torch import nn

from dist_glue.models.layers import Embedding, RMSNorm
from dist_glue.models.linear import Linear
from dist_glue.models.weight_loader import WeightLoader


class LayerFactory:
    trains_matrices = False
    trains_norms = False

    def __init__(self, weight_loader: WeightLoader) -> None:
        self.weight_loader = weight_loader
        self.backbone, self.provider = weight_loader.backbone, weight_loader.provider

    def create_linear(self, name: str) -> nn.Module:
        loader = self.weight_loader if self.trains_matrices else self.weight_loader.get_linear_loader(name)
        weight = loader.provide_matrix(name, self.trains_matrices)
        return Linear(name, weight, loader.weight_format, self.trains_matrices)

    def create_embedding(self, name: str) -> nn.Module:
        loader = self.weight_loader
        weight = loader.provide_matrix(name, self.trains_matrices)
        return Embedding(name, weight, loader.weight_format, self.trains_matrices)

    def create_norm(self, name: str) -> nn.Module:
        """Called for T5's norms. Other backbones keep their own, which train if `trains_norms` is set."""
        weight = self.weight_loader.weights.load_tensor(name).clone()
        return RMSNorm(name, weight, self.backbone.config.layer_norm_epsilon, self.trains_norms)

    def get_weight_shape(self, name: str) -> tuple[int, ...]:
        return self.weight_loader.weights.tensor_shapes[name]


class TrainableLayerFactory(LayerFactory):
    trains_matrices = trains_norms = True


def replicate_frozen_parameters[M: nn.Module](module: M) -> M:
    """Convert frozen parameters to buffers, which ZeRO doesn't shard."""
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(layer, name)
                layer.register_buffer(name, parameter.data)
    return module
