"""The ZeRO configuration of each method in a job, and the reason for it."""

from dataclasses import dataclass
from typing import Any

from dist_glue.distributed.ds_config import load_stage_config
from dist_glue.methods.base import Method
from dist_glue.models.backbone import Backbone
from dist_glue.models.weight_formats import WEIGHT_FORMATS
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weights import Weights
from dist_glue.planning.sharding import MAX_FLAT_FRACTION, ParameterSizes, choose_stage


@dataclass(frozen=True)
class StageChoice:
    config: dict[str, Any]
    reason: str

    @property
    def stage(self) -> int:
        return self.config["zero_optimization"]["stage"]


def resolve_stage(
    requested: dict[str, Any] | None,
    method: Method,
    backbone: Backbone,
    backbone_bits: int,
    rank_count: int,
    device_bytes: int,
    streams_backbone: bool = False,
) -> StageChoice:
    """`requested` is the user's DeepSpeed configuration, if any."""
    if requested:
        return StageChoice(requested, "as requested")
    weights, fraction = Weights(backbone), method.trainable_fraction * (method.learning_rates is not None)
    frozen_bytes = WeightLoader(weights, WEIGHT_FORMATS[backbone_bits]).backbone_bytes * (fraction < 1)
    frozen_bytes *= not streams_backbone
    sizes = ParameterSizes(int(4 * fraction * weights.parameter_count), frozen_bytes, 0, fraction <= MAX_FLAT_FRACTION)
    stage, reason = choose_stage(sizes, rank_count, device_bytes)
    return StageChoice(load_stage_config(stage), reason)
