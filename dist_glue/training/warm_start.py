"""Starts a network from a finished run's weights, for --init-from."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from dist_glue.config.recipes import Recipe
from dist_glue.data.tasks import Task
from dist_glue.errors import UserError
from dist_glue.methods.base import BuildContext, Method, Network
from dist_glue.models.loading import PretrainedWeights
from dist_glue.objectives.base import Objective
from dist_glue.runs.checkpoints import load_tensors
from dist_glue.runs.records import WEIGHTS_FILE, RunRecord


@dataclass(frozen=True)
class InitialRun:
    directory: Path
    record: RunRecord

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(directory, RunRecord.load(directory))

    @property
    def objective(self) -> Objective:
        return Task.deserialize(self.record.task_definition).objective

    def load_weights(self) -> dict[str, Tensor]:
        return load_tensors(self.directory / WEIGHTS_FILE)[0]

    def check_compatible(self, method_name: str, method: Method, recipe: Recipe, pretrained: PretrainedWeights) -> None:
        record, prefix = self.record, f"--init-from {self.directory}"
        stored_recipe = Recipe.deserialize(record.settings)
        if not stored_recipe.step_count:
            raise UserError(f"{prefix} is a run of {record.method}, which takes no steps to continue from")
        if method_name != record.method:
            raise UserError(f"{prefix} is a run of {record.method}, so it can't start {method_name}. Omit --method")
        stored_options = method.deserialize_options(record.settings["options"])
        if stored_options.keys() <= (options := asdict(method)).keys():
            stored_options = asdict(type(method)(**stored_options).resolve_options(pretrained.backbone))
        if names := [name for name, value in options.items() if value != stored_options.get(name)]:
            raise UserError(f"{prefix} has {names[0]}={stored_options.get(names[0])}, which --set can't change")
        if (recipe.paper_init, recipe.backbone_bits) != (stored_recipe.paper_init, stored_recipe.backbone_bits):
            raise UserError(
                f"{prefix} needs --recipe {record.recipe} and --backbone-bits {stored_recipe.backbone_bits}"
            )
        has_same_tokenizer = record.tokenizer_fingerprint in (None, pretrained.tokenizer_fingerprint)
        if pretrained.fingerprint != record.backbone_fingerprint or not has_same_tokenizer:
            raise UserError(
                f"{prefix} was trained on other weights or another tokenizer than those of {pretrained.name}"
            )

    def match_outputs(self, objective: Objective) -> tuple[list[int], list[int]]:
        """Return the indices of the common classes in `objective`, and in the run. A regression keeps every anchor."""
        stored = self.objective
        if not (len(objective.create_class_labels()) and len(stored.create_class_labels())):
            indices = list(range(len(stored.label_words))) if type(stored) is type(objective) else []
            return indices, indices
        index_by_name = {name: index for index, name in enumerate(stored.output_values)}
        names = objective.output_values
        indices = [index for index, name in enumerate(names) if name in index_by_name]
        return indices, [index_by_name[names[index]] for index in indices]

    def describe_transfer(self, objective: Objective) -> str:
        message = f"Starting from {self.directory}"
        if not (class_count := len(objective.create_class_labels())):
            return message
        kept_count, stored_count = len(self.match_outputs(objective)[0]), len(self.objective.create_class_labels())
        return (
            f"{message}: {kept_count:,} of its {stored_count:,} classes are kept, and {class_count - kept_count:,} "
            "are new" + ". Those without a row here can no longer be predicted" * (0 < kept_count < stored_count)
        )

    @torch.no_grad()
    def transfer_weights(
        self, network: Network, method: Method, context: BuildContext, objective: Objective, tokenizer: object
    ) -> dict[str, Tensor]:
        """Set the known classes' rows of the head and of the pooled classifier. Return the other weights, by key."""
        weights, (indices, stored_indices) = self.load_weights(), self.match_outputs(objective)
        recipe = Recipe.deserialize(self.record.settings)
        stored_context = method.create_context(context.weight_loader, self.objective, tokenizer, recipe, torch.float32)
        stored_network = Network(stored_context)
        for key, parameter in stored_network.get_trainable_parameters().items():
            parameter.copy_(weights.get(key, parameter))
        return network.transfer_weights(weights, stored_network.head, indices, stored_indices)
