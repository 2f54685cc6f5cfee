"""Tokenizes rows into a backbone's input template."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import numpy as np

from dist_glue.data.tokenization import PrefixTokenizer
from dist_glue.errors import UserError

CHUNK_ROW_COUNT = 1024  # bounds the ids that are stored in Python lists
UNREADABLE_CHARACTER_FRACTION = 0.5  # a row is unreadable if at least this fraction of its characters is unknown
UNKNOWN_TOKEN_FRACTION = 0.03  # above this, training warns. English text has well under 1%
MULTILINGUAL_MODEL = "intfloat/multilingual-e5-base"

Fields = tuple[list[int], ...]  # one row's token ids, for each of the task's prompts


@dataclass(frozen=True)
class InputTemplate:
    """A row is each text after its prefix, and then the suffix. Ids of token type 1 are offset by `vocab_size`."""

    prefixes: tuple[tuple[int, ...], ...]
    suffix: tuple[int, ...]
    text_offsets: tuple[int, ...]  # added to each text's ids
    prompts: tuple[str, ...] = ()  # the prefixes' text, unless they are special tokens
    lowercases: bool = False

    @classmethod
    def from_prompts(cls, prompts: tuple[str, ...], tokenizer: Any) -> Self:
        encodings = tokenizer.backend_tokenizer.encode_batch(list(prompts), add_special_tokens=False)
        prefixes = tuple(tuple(encoding.ids) for encoding in encodings)
        return cls(prefixes, (tokenizer.eos_token_id,), (0,) * len(prompts), prompts)

    def join_fields(self, fields: Fields, max_length: int) -> list[int]:
        row: list[int] = []
        for prefix, ids, offset in zip(self.prefixes, fields, self.text_offsets, strict=True):
            row += prefix
            row += [token_id + offset for token_id in ids] if offset else ids
        # Without special tokens, a text of characters that the tokenizer drops would leave no token to pool.
        return [*row[: max_length - len(self.suffix)], *self.suffix] or [0]


@dataclass(frozen=True, eq=False)
class TokenizedDataset:
    input_ids: np.ndarray  # all rows, concatenated
    lengths: np.ndarray
    starts: np.ndarray
    truncated_row_count: int
    unreadable_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # True if empty or mostly unknown
    unknown_token_count: int = 0

    def __len__(self) -> int:
        return len(self.lengths)


def encode_texts(
    template: InputTemplate, texts: tuple[list[str], ...], tokenizer: Any, max_length: int, truncation: str
) -> TokenizedDataset:
    """`truncation` is "end", which drops the last tokens, or "longest", which truncates the longer field first."""
    prefix_tokenizer = PrefixTokenizer(tokenizer, max_length)
    unknown_id, unknown_count = tokenizer.unk_token_id, 0
    text_budget = max_length - sum(map(len, (*template.prefixes, template.suffix)))
    if text_budget < len(texts):
        prompts = f"the prompts {''.join(template.prompts).strip()!r}" if template.prompts else "the special tokens"
        raise UserError(f"--max-length {max_length} leaves no tokens for text after {prompts}")
    id_chunks, unreadable_chunks, truncated_count = [np.zeros(0, np.int32)], [np.zeros(0, bool)], 0
    lengths: list[int] = []
    for start in range(0, len(texts[0]), CHUNK_ROW_COUNT):
        columns = [column[start : start + CHUNK_ROW_COUNT] for column in texts]
        if template.lowercases:
            columns = [[text.lower() for text in column] for column in columns]
        tokenized_rows = list(zip(*map(prefix_tokenizer.tokenize_texts, columns), strict=True))
        unreadable_chunks.append(_find_unreadable_rows(columns, tokenized_rows, prefix_tokenizer, unknown_id))
        rows = []
        for fields in tokenized_rows:
            if sum(map(len, fields)) > text_budget:
                truncated_count += 1
                fields = _truncate_longest(fields, text_budget) if truncation == "longest" else fields
            unknown_count += sum(ids.count(unknown_id) for ids in fields)
            rows.append(template.join_fields(fields, max_length))
        lengths += map(len, rows)
        id_chunks.append(np.fromiter(chain.from_iterable(rows), np.int32))
    row_lengths = np.array(lengths, np.int64)
    return TokenizedDataset(
        input_ids=np.concatenate(id_chunks),
        lengths=row_lengths,
        starts=np.cumsum(row_lengths) - row_lengths,
        truncated_row_count=truncated_count,
        unreadable_rows=np.concatenate(unreadable_chunks),
        unknown_token_count=unknown_count,
    )


def _truncate_longest(fields: Fields, token_budget: int) -> Fields:
    if len(fields) == 1:
        return (fields[0][:token_budget],)
    first, second = fields
    first_length = min(len(first), max(token_budget - len(second), token_budget // 2))
    return first[:first_length], second[: token_budget - first_length]


def _find_unreadable_rows(
    columns: list[list[str]], rows: list[Fields], prefix_tokenizer: PrefixTokenizer, unknown_id: int | None
) -> np.ndarray:
    """Characters are counted, not tokens, because a run of unknown characters is one token."""
    is_unreadable = np.array([not any(fields) for fields in rows])
    if indices := [index for index, fields in enumerate(rows) if any(unknown_id in ids for ids in fields)]:
        counts = [prefix_tokenizer.count_characters([column[index] for index in indices]) for column in columns]
        known_counts, unknown_counts = np.sum(counts, axis=0).T
        is_unreadable[indices] = unknown_counts >= UNREADABLE_CHARACTER_FRACTION * (known_counts + unknown_counts)
    return is_unreadable


def describe_unreadable(task_name: str, datasets: Sequence[TokenizedDataset]) -> str | None:
    """Return a warning about the text that the tokenizer can't represent, or None if it is below the thresholds."""
    unreadable_count = sum(int(dataset.unreadable_rows.sum()) for dataset in datasets)
    unknown_count = sum(dataset.unknown_token_count for dataset in datasets)
    token_count = sum(len(dataset.input_ids) for dataset in datasets)
    if unreadable_count:
        row_count = sum(len(dataset.lengths) for dataset in datasets)
        problem = (
            f"this model can't read {unreadable_count:,} of {row_count:,} rows, which are empty or consist mostly of "
            "characters that its tokenizer lacks"
        )
    elif unknown_count > UNKNOWN_TOKEN_FRACTION * token_count:
        problem = f"{unknown_count / token_count:.0%} of the tokens are unknown to this model's tokenizer"
    else:
        return None
    advice = (
        f". For other languages, use a multilingual backbone: --model {MULTILINGUAL_MODEL}" if unknown_count else ""
    )
    return f"{task_name}: {problem}{advice}"
