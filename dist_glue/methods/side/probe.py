"""A linear probe: logistic regression on the frozen backbone's pooled output."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dist_glue.features.taps import Features
from dist_glue.methods.base import BuildContext, Method, Network
from dist_glue.methods.pooled.base import PooledClassifier, PooledRows
from dist_glue.methods.pooled.logistic_regression import apply_coefficients, fit_logistic_regression, normalize_vectors
from dist_glue.methods.side.layers import copy_final_norm
from dist_glue.methods.side.sherl import Sherl
from dist_glue.models.backbone import Backbone, Taps
from dist_glue.objectives.linear_head import LinearHeadConfig
from dist_glue.utils.schema import Schema


class LinearProbe(PooledClassifier):
    weight_schema = Schema("final_norm")
    fit_bytes_per_value = 14

    def __init__(self, context: BuildContext) -> None:
        assert isinstance(context.head_config, LinearHeadConfig)
        hidden_size, label_count = context.backbone.hidden_size, context.head_config.label_count
        super().__init__(
            context.head_config.objective, {"mean": (hidden_size,), "coefficients": (label_count, hidden_size + 1)}
        )
        self.backbone, self.stack_name = context.backbone, context.backbone.stacks[0].name
        self.final_norm = copy_final_norm(context, self.stack_name, trainable=False)

    def pool_features(self, features: Features) -> Tensor:
        output = self.final_norm(features.hidden_states[self.stack_name][-1])
        return self.backbone.pool_tokens(output, features.layout)[:, 0]

    def compute_logits(self, vectors: Tensor) -> Tensor:
        return apply_coefficients(normalize_vectors(vectors, self.tensors["mean"]), self.tensors["coefficients"])

    def fit(self, rows: PooledRows) -> np.ndarray:
        result = fit_logistic_regression(self.objective, rows)
        self.tensors["mean"].copy_(result.mean)
        self.tensors["coefficients"].copy_(result.coefficients)
        return result.held_out_probabilities


class ProbeNetwork(Network):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        del self.head
        self.pooled_classifier = LinearProbe(context)

    def forward(self, features: Features) -> Tensor:
        assert self.pooled_classifier is not None
        return self.pooled_classifier(features)


@dataclass(frozen=True)
class Probe(Method):
    learning_rates = None
    uses_label_words = False
    streamed_max_tokens = Sherl.streamed_max_tokens

    def get_taps(self, backbone: Backbone) -> Taps:
        """The default method's, so that one pass over the backbone serves both."""
        return Sherl().get_taps(backbone)

    def build(self, context: BuildContext) -> Network:
        return ProbeNetwork(context)
