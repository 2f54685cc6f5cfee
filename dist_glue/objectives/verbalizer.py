"""The head: from the backbone's final hidden states to the label words' log-probabilities, without generation."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_glue.utils.schema import Schema


@dataclass(frozen=True)
class Verbalizer:
    """The tokens that distinguish a task's label words."""

    label_token_ids: tuple[tuple[int, ...], ...]
    shared_token_id: int | None = None  # a first token of several labels, which the second position distinguishes
    # No token distinguishes the labels, so each gets a trained vector, initialized from its tokens.
    uses_class_vectors: bool = False
    trains_token_rows: bool = False  # whether the label tokens' rows train too, as class vectors do
    delta_scale: float = 1.0  # the trained rows' learning rate, relative to the run's

    @classmethod
    def from_words(cls, words: tuple[str, ...], tokenizer: Any, allows_second_position: bool) -> "Verbalizer":
        def tokenize_words(texts: list[str]) -> list[tuple[int, ...]]:
            input_ids = tokenizer(texts, add_special_tokens=False).input_ids
            return [tuple(token_ids) or (tokenizer.unk_token_id,) for token_ids in input_ids]

        label_token_ids = tokenize_words(list(words))
        first_ids = [token_ids[0] for token_ids in label_token_ids]
        if len(set(first_ids)) == len(words):
            return cls(tuple((first_id,) for first_id in first_ids))
        shared_id = max(first_ids, key=first_ids.count)
        prefix_ids = [token_ids[: 1 + (token_ids[0] == shared_id)] for token_ids in label_token_ids]
        if allows_second_position and len(set(prefix_ids)) == len(words) and (shared_id,) not in prefix_ids:
            return cls(tuple(prefix_ids), shared_id)
        return cls(tuple(tokenize_words([re.sub(r"[_\-]+", " ", word) for word in words])), uses_class_vectors=True)

    @property
    def label_count(self) -> int:
        return len(self.label_token_ids)

    def get_output_prefix(self, start_token_id: int) -> list[int]:
        """Return the input token of each output position."""
        return [start_token_id] if self.shared_token_id is None else [start_token_id, self.shared_token_id]


class VerbalizerHead(nn.Module):
    """Stores only the label tokens' rows of the output embedding, from `load_rows`, after `fake_quantize`."""

    weight_schema = Schema(("shift", "class_vector_delta"))

    token_ids: Tensor
    weight: Tensor
    first_indices: Tensor
    second_indices: Tensor

    def __init__(
        self,
        verbalizer: Verbalizer,
        load_rows: Callable[[Sequence[int]], Tensor],
        input_scale: float,
        fake_quantize: Callable[[Tensor], Tensor],
        trainable: bool,
    ) -> None:
        super().__init__()
        self.input_scale, self.uses_class_vectors = input_scale, verbalizer.uses_class_vectors
        self.delta_scale = verbalizer.delta_scale
        label_ids = verbalizer.label_token_ids
        if self.uses_class_vectors:
            label_ids = tuple((index,) for index in range(len(label_ids)))
        first_ids = list(dict.fromkeys(ids[0] for ids in label_ids))
        second_ids = [ids[1] for ids in label_ids if len(ids) > 1]
        self.first_token_count = len(first_ids)

        if self.uses_class_vectors:
            weight = torch.stack([load_rows(ids).mean(0) for ids in verbalizer.label_token_ids])
        else:
            weight = load_rows(first_ids + second_ids)
        self.register_buffer("weight", fake_quantize(weight))
        has_delta = trainable and (self.uses_class_vectors or verbalizer.trains_token_rows)
        self.class_vector_delta = nn.Parameter(torch.zeros_like(weight)) if has_delta else None
        indices = {
            "token_ids": first_ids + second_ids,
            "first_indices": [first_ids.index(ids[0]) for ids in label_ids],
            "second_indices": [second_ids.index(ids[1]) if len(ids) > 1 else len(second_ids) for ids in label_ids],
        }
        for name, values in indices.items():
            self.register_buffer(name, torch.tensor(values))

    def get_first_token_ids(self, label_indices: list[int]) -> Tensor:
        return self.token_ids[self.first_indices[label_indices]]

    def copy_rows(self, source: "VerbalizerHead", indices: list[int], source_indices: list[int]) -> None:
        """A head without a delta keeps the backbone's rows."""
        if self.class_vector_delta is None:
            return
        rows, source_rows = self.first_indices[indices], source.first_indices[source_indices]
        if not (self.uses_class_vectors or source.uses_class_vectors) and torch.equal(self.token_ids, source.token_ids):
            rows = source_rows = torch.arange(len(self.weight))  # with those of the second position
        difference = source._add_delta(source.weight)[source_rows] - self.weight[rows]
        self.class_vector_delta[rows] = difference / self._compute_delta_unit(self.weight)

    def _compute_delta_unit(self, weight: Tensor) -> Tensor:
        """Relative to the weight's root mean square, which differs thirtyfold between T5 versions."""
        return weight.square().mean().sqrt() * self.delta_scale

    def _add_delta(self, weight: Tensor) -> Tensor:
        if self.class_vector_delta is None:
            return weight
        return weight + self.class_vector_delta * self._compute_delta_unit(weight)

    def forward(self, hidden_states: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """A method that trains the output embedding passes its `weight` or `bias` at `self.token_ids`."""
        weight = self._add_delta(self.weight if weight is None else weight)
        with torch.autocast(hidden_states.device.type, enabled=False):
            logits = F.linear(hidden_states.float() * self.input_scale, weight, bias)
        first_log_probabilities = (
            logits[:, 0, : self.first_token_count].log_softmax(-1).index_select(1, self.first_indices)
        )
        if hidden_states.shape[1] == 1:
            return first_log_probabilities
        second_log_probabilities = F.pad(logits[:, 1, self.first_token_count :].log_softmax(-1), (0, 1))
        return first_log_probabilities + second_log_probabilities.index_select(1, self.second_indices)
