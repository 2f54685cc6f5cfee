"""The interface between the trainer and a classifier that is fitted on pooled features."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from dist_glue.features.taps import Features
from dist_glue.objectives.base import Objective

MAX_VALUE_COUNT = 2**27  # of all pooled vectors. Above it, a fixed sample of the rows is used


@dataclass(frozen=True)
class PooledRows:
    vectors: Tensor  # [rows, features], in FEATURE_DTYPE
    targets: Tensor
    folds: list[np.ndarray]  # for cross-validation


class PooledClassifier(nn.Module, ABC):
    """What `fit` sets is in `fitted`: buffers, so that DeepSpeed neither trains nor shards them."""

    class_name_repeat_count: ClassVar[int] = 0  # how often each class's name counts as a row of that class
    fit_bytes_per_value: ClassVar[int] = 4  # for all the copies of the pooled vectors that `fit` holds

    def __init__(self, objective: Objective, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.objective, self.fitted = objective, nn.Module()
        for name, shape in shapes.items():
            self.fitted.register_buffer(name, torch.zeros(shape))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return dict(self.fitted.named_buffers())

    @property
    def max_row_count(self) -> int:
        return MAX_VALUE_COUNT // self.tensors["mean"].numel()

    def estimate_fit_bytes(self, row_count: int) -> int:
        """The vectors, and the fitted tensors with their gradients and optimizer state."""
        value_count = min(row_count, self.max_row_count) * self.tensors["mean"].numel()
        return value_count * self.fit_bytes_per_value + 5 * sum(tensor.nbytes for tensor in self.tensors.values())

    @abstractmethod
    def pool_features(self, features: Features) -> Tensor:
        """Return [rows, features]."""

    @abstractmethod
    def compute_logits(self, vectors: Tensor) -> Tensor: ...

    @abstractmethod
    def fit(self, rows: PooledRows) -> np.ndarray | None:
        """If it cross-validates, return the held-out probabilities of the rows of `rows.folds`."""

    def mix_with(self, log_probabilities: Tensor, features: Features) -> Tensor:
        """Return the network's prediction, from the output of its `forward`."""
        return log_probabilities

    def forward(self, features: Features) -> Tensor:
        with torch.autocast(features.layout.device.type, enabled=False):
            return self.objective.normalize_logits(self.compute_logits(self.pool_features(features)))
