"""Owns a side method's frozen backbone, and computes features into the feature buffer."""

from collections.abc import Sequence

import numpy as np
import torch

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.features.buffer import FeatureBuffer
from dist_glue.features.collation import Collator, create_packed_batch
from dist_glue.features.taps import FeatureConfig, write_taps
from dist_glue.models.backbone import BackboneModel
from dist_glue.models.factory import LayerFactory
from dist_glue.models.layers import enable_autocast
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.runtime.executors import BatchInputs, Executor

# A window is the micro-batches that pass through the backbone together, for one gather or read of each block.
WINDOW_MICRO_BATCH_COUNT = 4
MAX_WINDOW_TOKENS = 8192  # unless one micro-batch has more


def compute_window_tokens(max_tokens: int, is_sharded: bool = False) -> int:
    """Sharding frees more memory than a doubled window takes, and that halves the gathers."""
    return max(max_tokens, min(WINDOW_MICRO_BATCH_COUNT * max_tokens, MAX_WINDOW_TOKENS) * (1 + is_sharded))


class FeatureExtractor:
    def __init__(
        self,
        weight_loader: WeightLoader,
        config: FeatureConfig,
        output_prefix: Sequence[int],
        compute_dtype: torch.dtype,
        dropout_p: float,
        max_tokens: int,
        window_tokens: int,
        executor: Executor,
        collator: Collator,
    ) -> None:
        self.weight_loader, self.config, self.compute_dtype = weight_loader, config, compute_dtype
        self.dropout_p, self.max_tokens, self.executor, self.collator = dropout_p, max_tokens, executor, collator
        self.device, provider = executor.device, weight_loader.provider
        self.output_prefix = torch.tensor(output_prefix, device=self.device)
        self.buffer = FeatureBuffer(config, self.device)
        self.model: BackboneModel | None = None
        self.window_tokens = window_tokens
        self.shard_tokens = min(WINDOW_MICRO_BATCH_COUNT * max_tokens, MAX_WINDOW_TOKENS, window_tokens)
        self._model_executor = executor if provider.is_resident else Executor(self.device)

    def load_model(self) -> BackboneModel:
        if self.model is None:
            factory = LayerFactory(self.weight_loader)
            gather_parameters = factory.provider.gather_parameters
            self.model = factory.backbone.build_model(factory, self.dropout_p, gather_parameters=gather_parameters)
            self.model.eval()
        return self.model

    def unload_model(self) -> None:
        self.executor.reset()  # its graphs hold the weights' addresses
        self.model = None

    def reserve_scratch(self, vector_count: int) -> int:
        """Return the offset of scratch space for `vector_count` vectors."""
        if vector_count > self.buffer.scratch_capacity:
            self.executor.reset()
            # The margin avoids recapturing the graphs for a slightly larger batch.
            self.buffer.reallocate(vector_count + (self.device.type == "cuda") * vector_count // 8)
        return self.buffer.scratch_offset

    def extract_features(
        self,
        dataset: TokenizedDataset,
        batches: list[np.ndarray],
        offsets: np.ndarray,
        training: bool = False,
        capture_after: int = 1,
    ) -> None:
        """Run the backbone on the rows of `batches`, and write their features to the buffer at `offsets`."""
        if (model := self.load_model()).training != training:
            model.train(training)
        inputs = [self.collator.collate_batch(dataset, rows, offsets) for rows in batches or [np.arange(0)]]
        self._model_executor.run(("extract", training), self._write_features, *inputs, capture_after=capture_after)

    def _write_features(self, *inputs: BatchInputs) -> None:
        batches = [create_packed_batch(batch) for batch in inputs]
        offsets = [batch.tensors["offsets"] for batch in inputs]
        with torch.no_grad(), enable_autocast(self.compute_dtype, self.device):
            write_tap = self.buffer.create_writer([batch.layout for batch in batches], offsets)
            write_taps(self.load_model(), batches, self.output_prefix, self.config.taps, write_tap)
