"""The head of a backbone that doesn't output label words: a new linear layer on the pooled output."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_glue.objectives.base import Objective
from dist_glue.utils.schema import Schema

LEARNING_RATE = 3e-3
MAX_LOGIT_SCALE = 10.0


@dataclass(frozen=True)
class LinearHeadConfig:
    objective: Objective
    learning_rate: float = LEARNING_RATE  # the run's

    @property
    def label_count(self) -> int:
        return len(self.objective.label_words)

    def get_output_prefix(self, start_token_id: int) -> list[int]:
        return [start_token_id]


class LinearHead(nn.Module):
    """Methods' learning rates differ a thousandfold. Scaled logits make the head learn at one rate under all."""

    weight_schema = Schema("weight", "bias")

    def __init__(self, config: LinearHeadConfig, hidden_size: int) -> None:
        super().__init__()
        self.objective = config.objective
        self.logit_scale = min(LEARNING_RATE / (config.learning_rate or LEARNING_RATE), MAX_LOGIT_SCALE)
        self.weight = nn.Parameter(torch.zeros(config.label_count, hidden_size))
        # From zero, a balanced batch's gradient would be rounding error, which Adam scales to a full step.
        self.bias = nn.Parameter(torch.linspace(-0.01, 0.01, config.label_count) / self.logit_scale)

    def copy_rows(self, source: "LinearHead", indices: list[int], source_indices: list[int]) -> None:
        factor = source.logit_scale / self.logit_scale
        self.weight[indices] = source.weight[source_indices] * factor
        self.bias[indices] = source.bias[source_indices] * factor

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Map [rows, 1, hidden_size] to log-probabilities."""
        with torch.autocast(hidden_states.device.type, enabled=False):
            normalized = F.layer_norm(hidden_states[:, 0].float(), hidden_states.shape[-1:])
            return self.objective.normalize_logits(F.linear(normalized, self.weight, self.bias) * self.logit_scale)
