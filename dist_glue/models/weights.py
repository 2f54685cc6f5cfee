"""A backbone's float tensors, by name."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from dist_glue.models.backbone import Backbone


class Weights:
    """This base class returns uninitialized tensors, for callers that need only shapes."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone

    @cached_property
    def head_name(self) -> str:
        head = self.backbone.language_head
        return head.untied_name if head and not head.is_tied else self.backbone.embedding_name

    @cached_property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self.backbone.tensor_shapes
        return shapes | {self.head_name: shapes[self.backbone.embedding_name]}

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes.values())

    def load_tensor(self, name: str) -> Tensor:
        """Return an fp32 tensor."""
        return torch.empty(self.tensor_shapes[name])

    def load_rows(self, name: str, indices: Sequence[int] | Tensor) -> Tensor:
        return self.load_tensor(name)[torch.as_tensor(indices)]

    def iterate_chunks(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        """Yield row ranges and their values, in any float dtype. A chunk is valid until the next is requested."""
        yield slice(None), self.load_tensor(name)

    def check_shape(self, name: str) -> None:
        """Raise if the stored tensor's shape differs from the configuration's."""

    def start_readahead(self, name: str) -> None:
        """A hint that the tensor will be loaded soon."""
