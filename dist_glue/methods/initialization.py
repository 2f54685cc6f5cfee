"""The initialization of linear layers that methods add."""

from torch import nn

PAPER_INIT_STD = 0.01


def create_paper_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.normal_(layer.weight, std=PAPER_INIT_STD)
    nn.init.zeros_(layer.bias)
    return layer


def create_output_linear(in_features: int, out_features: int, paper_init: bool) -> nn.Linear:
    """The last layer of a residual branch. Initialized to zero, it preserves the frozen model's predictions."""
    layer = create_paper_linear(in_features, out_features)
    if not paper_init:
        nn.init.zeros_(layer.weight)
    return layer
