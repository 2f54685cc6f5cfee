"""A two-layer perceptron on the pooled states of several taps, which a side network is averaged with."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_glue.features.taps import FeatureConfig, Features
from dist_glue.methods.pooled.base import PooledClassifier, PooledRows
from dist_glue.models.kernels import apply_dropout
from dist_glue.objectives.base import Objective

TAP_COUNT = 4
MAX_HIDDEN_SIZE = 512
DROPOUT_P, LABEL_SMOOTHING = 0.3, 0.15
LEARNING_RATE, WEIGHT_DECAY, BATCH_SIZE = 1e-3, 0.05, 128
BASE_STEP_COUNT, BASE_ROW_COUNT = 200, 750
STEP_FRACTIONS = (0.125, 0.35, 1.0)
MIN_VALIDATION_ROW_COUNT = 50
STATISTICS_ROW_COUNT = 4096
LAYER_TENSOR_NAMES = ("hidden_weight", "hidden_bias", "output_weight", "output_bias")


class TapClassifier(PooledClassifier):
    """Early taps keep the words themselves, which the last one has abstracted from."""

    class_name_repeat_count = 3

    def __init__(self, objective: Objective, config: FeatureConfig) -> None:
        backbone, label_count = config.backbone, len(objective.label_words)
        stack_name = backbone.stacks[0].name
        last_index = config.tap_counts[stack_name] - 1
        tap_indices = sorted(set(np.linspace(0, last_index, TAP_COUNT).round().astype(int).tolist()))
        input_shape, hidden_size = (len(tap_indices), backbone.hidden_size), min(backbone.hidden_size, MAX_HIDDEN_SIZE)
        shapes = {
            "mean": input_shape,
            "inverse_std": input_shape,
            "hidden_weight": (hidden_size, math.prod(input_shape)),
            "hidden_bias": (hidden_size,),
            "output_weight": (label_count, hidden_size),
            "output_bias": (label_count,),
            "ensemble_weight": (),
        }
        super().__init__(objective, shapes)
        self.backbone, self.stack_name, self.tap_indices = backbone, stack_name, tap_indices

    def pool_features(self, features: Features) -> Tensor:
        taps, layout = features.hidden_states[self.stack_name], features.layout
        means = [layout.compute_row_means(taps[index].float()) for index in self.tap_indices[:-1]]
        return torch.cat([*means, self.backbone.pool_tokens(taps[-1].float(), layout)[:, 0]], 1)

    def compute_logits(
        self, vectors: Tensor, layers: dict[str, Tensor] | None = None, training: bool = False
    ) -> Tensor:
        """`layers` replace the fitted ones."""
        tensors = self.tensors | (layers or {})
        standardized = (vectors.float().view(-1, *tensors["mean"].shape) - tensors["mean"]) * tensors["inverse_std"]
        *early_taps, last_tap = F.rms_norm(standardized, standardized.shape[-1:], eps=1e-6).unbind(1)
        # The last tap has as much variance as the others together.
        inputs = torch.cat([*early_taps, last_tap * len(early_taps) ** 0.5], 1) * 0.8
        hidden = F.linear(apply_dropout(inputs, DROPOUT_P, training), tensors["hidden_weight"], tensors["hidden_bias"])
        hidden = apply_dropout(F.gelu(hidden), DROPOUT_P, training)
        return F.linear(hidden, tensors["output_weight"], tensors["output_bias"])

    def fit(self, rows: PooledRows) -> None:
        """It continues from its current tensors, if a stored run's were loaded."""
        tensors = self.tensors
        if not tensors["inverse_std"].any():
            sample = rows.vectors[:: math.ceil(len(rows.vectors) / STATISTICS_ROW_COUNT)].float()
            sample = sample.view(-1, *tensors["mean"].shape)
            std = sample.std(0, correction=0)
            tensors["mean"].copy_(sample.mean(0))
            tensors["inverse_std"].copy_(1 / (std + 0.1 * std.mean(1, keepdim=True) + 1e-6))
        tensors["ensemble_weight"].fill_(0.5)
        for name, tensor in self._train_layers(rows.vectors, rows.targets, self._select_step_fraction(rows)).items():
            tensors[name].copy_(tensor)

    def _select_step_fraction(self, rows: PooledRows) -> float:
        """On noisy labels, such as grades of sentiment, the full number of steps overfits."""
        if not rows.folds or len(rows.folds[0]) < MIN_VALIDATION_ROW_COUNT:
            return STEP_FRACTIONS[-1]
        is_held_out = torch.from_numpy(np.isin(np.arange(len(rows.vectors)), rows.folds[0]))
        held_out, kept = (mask.nonzero()[:, 0].to(rows.vectors.device) for mask in (is_held_out, ~is_held_out))
        best_fraction, best_loss = STEP_FRACTIONS[0], math.inf
        for fraction in STEP_FRACTIONS:
            layers = self._train_layers(rows.vectors[kept], rows.targets[kept], fraction)
            log_probabilities = self.objective.normalize_logits(self.compute_logits(rows.vectors[held_out], layers))
            if (loss := self.objective.compute_loss(log_probabilities, rows.targets[held_out]).item()) >= best_loss:
                break
            best_fraction, best_loss = fraction, loss
        return best_fraction

    @torch.enable_grad()
    def _train_layers(self, vectors: Tensor, targets: Tensor, step_fraction: float) -> dict[str, Tensor]:
        tensors, row_count = self.tensors, len(vectors)
        layers = {name: tensors[name].clone() for name in LAYER_TENSOR_NAMES}
        if not layers["hidden_weight"].any():
            layers["hidden_weight"].copy_(torch.nn.init.kaiming_uniform_(layers["hidden_weight"].cpu(), a=math.sqrt(5)))
        parameters = [tensor.requires_grad_() for tensor in layers.values()]
        optimizer = torch.optim.AdamW(parameters, weight_decay=WEIGHT_DECAY, fused=True)
        targets = self.objective.smooth_targets(targets, LABEL_SMOOTHING)
        step_count = round(step_fraction * BASE_STEP_COUNT * max(1, row_count / BASE_ROW_COUNT) ** 0.6)
        warmup_count = step_count // 10
        batches: list[Tensor] = []
        for step in range(step_count):
            batches = batches or list(torch.randperm(row_count).tensor_split(math.ceil(row_count / BATCH_SIZE)))
            batch = batches.pop().to(vectors.device)
            schedule = min((step + 1) / warmup_count, (step_count - step) / (step_count - warmup_count))
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * schedule
            optimizer.zero_grad()
            log_probabilities = self.objective.normalize_logits(
                self.compute_logits(vectors[batch], layers, training=True)
            )
            (self.objective.compute_loss(log_probabilities, targets[batch]) / len(batch)).backward()
            optimizer.step()
        return {name: tensor.detach() for name, tensor in layers.items()}

    def mix_with(self, log_probabilities: Tensor, features: Features) -> Tensor:
        """Return the logarithm of the weighted mean of both distributions."""
        weight = self.tensors["ensemble_weight"]
        return torch.logaddexp(log_probabilities + (1 - weight).log(), self(features) + weight.log())
