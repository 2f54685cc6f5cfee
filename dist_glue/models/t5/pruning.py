"""Structured pruning of T5's blocks to a smaller hidden size."""

import torch
from torch import Tensor

from dist_glue.models.backbone import Backbone, PruningConfig
from dist_glue.models.t5.config import EMBEDDING, Sublayer, T5ModelConfig, get_final_norm_name, get_position_bias_name
from dist_glue.models.weights import Weights


class PrunedWeights(Weights):
    """Each matrix keeps its highest-scoring rows, and as columns the rows that its predecessor kept."""

    def __init__(self, backbone: Backbone, config: T5ModelConfig, source: Weights, pruning: PruningConfig) -> None:
        super().__init__(backbone)
        self.config, self.source, self.pruning = config, source, pruning
        self.tensors: dict[str, Tensor] = {}
        embedding_indices = self._select_rows([EMBEDDING], None, config.hidden_size)
        residual_indices = embedding_indices
        for stack_name, tapped_indices in pruning.taps.items():
            name = get_position_bias_name(stack_name)
            self.tensors[name] = source.load_tensor(name)
            name = get_final_norm_name(stack_name)
            if pruning.is_chained:
                for block_index in range(config.num_layers_by_stack[stack_name]):
                    for sublayer in config.list_sublayers(stack_name, block_index):
                        residual_indices = self._prune_sublayer(sublayer, residual_indices, residual_indices)
                self.tensors[name] = source.load_tensor(name)[residual_indices]
            else:
                encoder_indices, residual_indices = residual_indices, embedding_indices
                for block_index in tapped_indices:
                    for sublayer in config.list_sublayers(stack_name, block_index):
                        residual_indices = self._prune_sublayer(sublayer, residual_indices, encoder_indices)
                self.tensors[name] = torch.ones(config.hidden_size)

    def load_tensor(self, name: str) -> Tensor:
        return self.tensors[name]

    def _prune_sublayer(self, sublayer: Sublayer, residual_indices: Tensor, encoder_indices: Tensor) -> Tensor:
        """Return the kept indices of the sublayer's output."""
        config, source = self.config, self.source
        self.tensors[sublayer.norm_name] = source.load_tensor(sublayer.norm_name)[residual_indices]
        count = config.head_dim * config.num_heads if sublayer.is_attention else config.intermediate_size
        # Rows that are selected within each head keep the head's position bias.
        group_count = config.num_heads if sublayer.is_attention and not self.pruning.is_chained else 1
        inner_indices = self._select_rows(list(sublayer.input_names), residual_indices, count, group_count)
        for name in sublayer.input_names:
            columns = encoder_indices if name in sublayer.encoder_input_names else residual_indices
            self.tensors[name] = source.load_rows(name, inner_indices)[:, columns]
        output_indices = self._select_rows([sublayer.output_name], inner_indices, config.hidden_size)
        output_rows = source.load_rows(sublayer.output_name, output_indices)
        self.tensors[sublayer.output_name] = output_rows[:, inner_indices]
        return output_indices

    def _select_rows(self, names: list[str], columns: Tensor | None, count: int, group_count: int = 1) -> Tensor:
        """Return `count` rows, equally many of each group, with the largest product of scores in the matrices."""
        columns = columns if self.pruning.is_chained else None
        compute_row_scores = self.pruning.compute_row_scores or self._compute_magnitudes
        log_scores = torch.stack([compute_row_scores(name, columns).clamp_min(1e-30).log() for name in names])
        totals = log_scores.sum(0).view(group_count, -1)
        selected = totals.topk(count // group_count).indices.sort().values
        return (selected + torch.arange(group_count)[:, None] * totals.shape[1]).flatten()

    def _compute_magnitudes(self, name: str, columns: Tensor | None) -> Tensor:
        chunks = (chunk if columns is None else chunk[:, columns] for _, chunk in self.source.iterate_chunks(name))
        norms = [chunk.float().abs().sum(0 if name == EMBEDDING else 1) for chunk in chunks]
        return torch.stack(norms).sum(0) if name == EMBEDDING else torch.cat(norms)
