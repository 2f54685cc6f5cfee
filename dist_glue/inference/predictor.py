"""A trained network on one device, without DeepSpeed."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dist_glue.config.recipes import Recipe
from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.sampler import TokenBatchSampler
from dist_glue.data.tasks import Task
from dist_glue.errors import CorruptFileError
from dist_glue.features.evaluation import compute_probabilities, merge_probabilities
from dist_glue.features.loader import TokenLoader
from dist_glue.inference.options import InferencePlan
from dist_glue.methods.base import Method, Network
from dist_glue.methods.loaders import build_dataloader
from dist_glue.methods.loading import build_network
from dist_glue.models.loading import PretrainedWeights
from dist_glue.models.streaming import create_local_provider
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weight_patches import PATCH_SCHEMA, WeightPatch, extract_patch
from dist_glue.runs.checkpoints import load_tensors
from dist_glue.runtime.executors import BatchInputs, Executor, create_executor
from dist_glue.runtime.generator_lock import generator_lock
from dist_glue.utils.console import Console


@dataclass(frozen=True)
class Predictor:
    network: Network
    loader: TokenLoader
    sampler: TokenBatchSampler
    executor: Executor

    @classmethod
    def load(
        cls,
        weights_path: Path,
        pretrained: PretrainedWeights,
        method: Method,
        task: Task,
        recipe: Recipe,
        plan: InferencePlan,
    ) -> "Predictor":
        device, memory_plan = plan.device, plan.memory.plan
        provider = create_local_provider(device, memory_plan.streams_backbone)
        weights, _ = load_tensors(weights_path)
        patch = _get_complete_patch(weights, weights_path)
        context = method.create_context(
            WeightLoader.create(
                pretrained, recipe.backbone_bits, plan.precision == "int8", patch, provider, plan.has_ample_memory
            ),
            task.objective,
            pretrained.tokenizer,
            recipe,
            plan.compute_dtype,
        )
        with generator_lock, torch.random.fork_rng([]), torch.no_grad():
            network = build_network(method, context).to(device).eval()
            for key, parameter in (network.get_trainable_parameters() | network.get_fitted_tensors()).items():
                if (weight := _get_weight(weights, key, weights_path)).shape != parameter.shape:
                    raise CorruptFileError(
                        f"{weights_path}: {key} has shape {tuple(weight.shape)}; "
                        f"the method requires {tuple(parameter.shape)}"
                    )
                parameter.copy_(weights.pop(key))
        executor = create_executor(device, plan.uses_graphs, Console().log_warning)
        max_tokens = memory_plan.max_tokens
        loader = build_dataloader(method, context, max_tokens, executor, window_tokens=memory_plan.window_tokens)
        return cls(network, loader, TokenBatchSampler(0, (0,), max_tokens), executor)

    def compute_probabilities(self, dataset: TokenizedDataset, rows: np.ndarray) -> np.ndarray:
        """Return probabilities of shape [len(rows), label words]. `rows` must be in ascending order."""
        micro_batches = self.sampler.split_batch(rows, dataset.lengths + self.loader.collator.added_token_count)
        predict = partial(self.executor.run, "predict", self._run_forward)
        result = compute_probabilities([predict], self.loader.iterate_inputs(dataset, micro_batches))
        return merge_probabilities([result], rows)[0]

    def _run_forward(self, inputs: BatchInputs) -> Tensor:
        return self.network(self.loader.load_batch(inputs))


def _get_weight(weights: dict[str, Tensor], key: str, path: Path) -> Tensor:
    if key not in weights:
        raise CorruptFileError(f"{path} is damaged: it lacks the key {key!r}. Restore it, or train the run again")
    return weights[key]


def _get_complete_patch(weights: dict[str, Tensor], path: Path) -> WeightPatch:
    matrix_prefixes = sorted({key.rpartition("/")[0] for key in extract_patch(weights)})
    keys = [f"{prefix}/{part}" for prefix in matrix_prefixes for part in ("rows", *PATCH_SCHEMA.attribute_by_key)]
    return {key: _get_weight(weights, key, path) for key in keys}
