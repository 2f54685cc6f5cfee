"""The pretrained model without training: the baseline for every other method."""

from dataclasses import dataclass

from dist_glue.methods.base import BuildContext, Method, Network
from dist_glue.methods.peft.base import PeftNetwork
from dist_glue.models.factory import LayerFactory


@dataclass(frozen=True)
class Frozen(Method):
    learning_rates = None

    def build(self, context: BuildContext) -> Network:
        return PeftNetwork(context, LayerFactory(context.weight_loader), trains_head=False)
