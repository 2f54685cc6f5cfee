"""The protocol between the trainer and a method."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from dist_glue.config.recipes import LearningRates, Recipe
from dist_glue.errors import UserError
from dist_glue.features.taps import FeatureConfig
from dist_glue.methods.pooled.base import PooledClassifier
from dist_glue.models.backbone import Backbone, Taps
from dist_glue.models.layers import enable_autocast
from dist_glue.models.weight_keys import get_weight_key
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weight_patches import WeightPatch
from dist_glue.objectives.base import Objective
from dist_glue.objectives.linear_head import LinearHead, LinearHeadConfig
from dist_glue.objectives.verbalizer import Verbalizer, VerbalizerHead
from dist_glue.utils.schema import Schema

OptimizerFactory = Callable[[Iterable[Any]], torch.optim.Optimizer]


class AuxiliaryFit(Protocol):
    """Trains a network that reads `PackedBatch`es for a few steps, and returns its trainable weights."""

    def __call__(
        self, network: "Network", create_optimizer: OptimizerFactory, step_count: int, batch_size: int, max_tokens: int
    ) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class BuildContext:
    """What a method builds its network from."""

    weight_loader: WeightLoader
    head_config: Verbalizer | LinearHeadConfig
    compute_dtype: torch.dtype = torch.float32
    dropout_p: float = 0.0
    backbone_dropout_p: float = 0.0  # in a side method's frozen blocks
    paper_init: bool = False  # if False, the initial network gives the frozen model's predictions
    checkpointing: bool = False
    ensemble_objective: Objective | None = None  # set if the network is averaged with a classifier on pooled taps
    fit: AuxiliaryFit | None = None  # None if saved weights will replace the initialization
    sum_over_ranks: Callable[[Tensor], Tensor] = torch.clone  # of a vector on the CPU; set with `fit`

    @property
    def backbone(self) -> Backbone:
        return self.weight_loader.backbone

    @property
    def output_prefix(self) -> list[int]:
        language_head = self.backbone.language_head
        return self.head_config.get_output_prefix(language_head.start_token_id if language_head else 0)


def _build_head(context: BuildContext, trains_head: bool) -> VerbalizerHead | LinearHead:
    loader, config, language_head = context.weight_loader, context.head_config, context.backbone.language_head
    if isinstance(config, LinearHeadConfig):
        return LinearHead(config, context.backbone.hidden_size)
    assert language_head is not None
    load_rows = partial(loader.weights.load_rows, loader.weights.head_name)
    return VerbalizerHead(config, load_rows, language_head.input_scale, loader.weight_format.fake_quantize, trains_head)


class Network(nn.Module):
    """`forward` maps a batch to log-probabilities, [rows, labels], by calling `self.head`."""

    weight_schema = Schema(("readout", "head"), "pooled_classifier")

    output_prefix: Tensor

    def __init__(self, context: BuildContext, trains_head: bool = True) -> None:
        """`trains_head` applies to a head of label words. A linear head is new, so it always trains."""
        super().__init__()
        self.head = _build_head(context, trains_head)
        self.pooled_classifier: PooledClassifier | None = None
        self.register_buffer("output_prefix", torch.tensor(context.output_prefix))
        self.label_count = context.head_config.label_count
        self.backbone, self.compute_dtype, self.dropout_p = context.backbone, context.compute_dtype, context.dropout_p

    def __call__(self, batch: Any) -> Tensor:
        with enable_autocast(self.compute_dtype, batch.layout.device):
            output = super().__call__(batch)
        expected_shape = (batch.layout.row_count, self.label_count)
        if getattr(output, "shape", None) != expected_shape:
            actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise UserError(
                f"{type(self).__name__}.forward returned {actual}; expected the head's output, {expected_shape}"
            )
        if self.pooled_classifier is None or self.training:
            return output
        return self.pooled_classifier.mix_with(output, batch)

    def transfer_weights(
        self, weights: dict[str, Tensor], stored_head: nn.Module, indices: list[int], stored_indices: list[int]
    ) -> dict[str, Tensor]:
        """Give the classes `indices` what a stored run has for `stored_indices`. Return its other weights, by key."""
        if type(self.head) is type(stored_head) and indices:
            self.head.copy_rows(stored_head, indices, stored_indices)  # type: ignore[arg-type]
        for key, tensor in self.get_fitted_tensors().items():
            if key in weights and ".output_" in key:
                tensor[indices] = weights[key][stored_indices]
            elif key in weights:
                tensor.copy_(weights[key])
        keys = self.get_trainable_parameters()
        return {key: weights[key] for key in keys if key in weights and not key.startswith("readout.")}

    def set_ensemble_weight(self, weight: float) -> None:
        assert self.pooled_classifier is not None
        self.pooled_classifier.tensors["ensemble_weight"].fill_(weight)

    def get_fitted_tensors(self) -> dict[str, Tensor]:
        """Return the pooled classifier's tensors by their keys in weights files."""
        tensors = self.pooled_classifier.tensors if self.pooled_classifier else {}
        return {f"pooled_classifier.{name}": tensor for name, tensor in tensors.items()}

    def copy_fitted_tensors(self) -> dict[str, Tensor]:
        return {key: tensor.to("cpu", copy=True) for key, tensor in self.get_fitted_tensors().items()}

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return them by their keys in weights files."""
        parameters = self.named_parameters()
        return {get_weight_key(self, path): parameter for path, parameter in parameters if parameter.requires_grad}


@dataclass(frozen=True)
class Method:
    """A subclass's fields are its options: `--set name=value` changes them, and each run records them."""

    learning_rates: ClassVar[LearningRates | None]  # None if the training loop has nothing to train
    uses_label_words: ClassVar[bool] = True  # if False, the head is linear on every backbone
    backbone_bits: ClassVar[tuple[int, ...]] = (16, 8, 32)  # the values of --backbone-bits, the default first
    # An upper estimate of trainable over backbone parameters, from which the default ZeRO stage is chosen.
    trainable_fraction: ClassVar[float] = 0.03
    # If set, `auto` uses int8 only for training steps, so that scores and predictions are those of the run's export.
    predicts_in_float: ClassVar[bool] = False
    paper_options: ClassVar[Mapping[str, Any]] = {}  # the defaults that --recipe paper changes
    # What a stored run means by omitting an option. These values are never stored, so every format has the same ids.
    implied_options: ClassVar[Mapping[str, Any]] = {}
    streamed_max_tokens: ClassVar[int] = 2048  # the default token budget under --stream-backbone without --device-gb

    def build(self, context: BuildContext) -> Network:
        raise NotImplementedError

    @classmethod
    def deserialize_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        options = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
        return {**cls.implied_options, **options}

    def serialize_options(self) -> dict[str, Any]:
        """A method's field names are its `--set` keys, so they need no schema."""
        return {
            name: value for name, value in asdict(self).items() if (name, value) not in self.implied_options.items()
        }

    def describe_options(self, backbone: Backbone) -> dict[str, Any]:
        """Return every option, with the values that an empty default stands for."""
        return asdict(self)

    def has_linear_head(self, backbone: Backbone, objective: Objective) -> bool:
        return not (self.uses_label_words and backbone.language_head and objective.has_exclusive_outputs)

    def create_verbalizer(self, objective: Objective, tokenizer: Any, recipe: Recipe) -> Verbalizer:
        return objective.create_verbalizer(tokenizer)

    def create_context(
        self,
        weight_loader: WeightLoader,
        objective: Objective,
        tokenizer: Any,
        recipe: Recipe,
        compute_dtype: torch.dtype,
        checkpointing: bool = False,
    ) -> BuildContext:
        is_linear = self.has_linear_head(weight_loader.backbone, objective)
        head_config = (
            LinearHeadConfig(objective, recipe.learning_rate)
            if is_linear
            else self.create_verbalizer(objective, tokenizer, recipe)
        )
        dropouts = (recipe.dropout, recipe.dropout * recipe.backbone_dropout)
        return BuildContext(
            weight_loader,
            head_config,
            compute_dtype,
            *dropouts,
            recipe.paper_init,
            checkpointing,
            objective if recipe.ensemble else None,
        )

    def resolve_options(self, backbone: Backbone) -> Self:
        """Return a copy whose options are validated, and are equal for any two spellings of one network."""
        return self

    def get_taps(self, backbone: Backbone) -> Taps | None:
        """If there are taps, the network reads `Features`. Otherwise it reads a `PackedBatch`."""
        return None

    def create_feature_config(self, context: BuildContext) -> FeatureConfig | None:
        taps = self.get_taps(context.backbone)
        return FeatureConfig(context.backbone, taps, len(context.output_prefix)) if taps else None

    @property
    def can_stream(self) -> bool:
        """Whether the backbone's matrices stay frozen."""
        return self.trainable_fraction < 1

    @property
    def prefers_small_batches(self) -> bool:
        """Whether the default recipe trains it on new labels with smaller batches and fewer epochs, on a T5."""
        return False

    @property
    def added_token_count(self) -> int:
        """The number of tokens that the network prepends to each row."""
        return 0

    def get_requantization_steps(self, steps_per_epoch: int, step_count: int) -> list[int]:
        """Return the steps after which `requantize` changes the frozen backbone."""
        return []

    def estimate_requantization_bytes(self, context: BuildContext, requantization_count: int) -> tuple[int, int]:
        """Return the size of the final patch, and the peak of `requantize` beyond the weights."""
        return 0, 0

    def requantize(self, context: BuildContext, trained_weights: dict[str, Tensor]) -> WeightPatch:
        raise NotImplementedError
