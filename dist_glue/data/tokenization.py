"""Computes the first tokens of each text by tokenizing only a prefix of it."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from tokenizers import Encoding
from tokenizers.models import BPE, Unigram

from dist_glue.data.word_cache import WordCache, tokenizes_by_word

MIN_WORD_CACHE_TEXT_COUNT = 500  # fewer texts repeat too few words
BATCH_CHARACTERS = 500_000  # bounds the tokenizer's memory
CHARACTERS_PER_TOKEN = 6  # sets the initial prefix length; English has about 4
PREFIX_GROWTH_FACTOR = 4
MARGIN_TOKENS = 32  # a prefix may end inside a special token or a combining sequence, which changes its last tokens
WORD_MARKER = "▁"


class CharacterCounts(NamedTuple):
    known_count: int
    unknown_count: int


class PrefixTokenizer:
    """Equivalent to tokenizing each complete text and keeping its first `token_limit` tokens."""

    def __init__(self, tokenizer: Any, token_limit: int) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._unknown_id = tokenizer.unk_token_id
        self._token_limit = token_limit
        self._initial_prefix_length = CHARACTERS_PER_TOKEN * (token_limit + MARGIN_TOKENS)

    def tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        ids_by_text: dict[str, list[int]] = {}
        if len(texts) >= MIN_WORD_CACHE_TEXT_COUNT and self._word_cache:
            short_texts = (text for text in dict.fromkeys(texts) if len(text) <= self._initial_prefix_length)
            plain_texts = [text for text in short_texts if text.isascii() and text.isprintable()]
            for batch in _split_batches(plain_texts, self._initial_prefix_length):
                ids_by_text.update(zip(batch, self._word_cache.tokenize_texts(batch), strict=True))
        encodings = self._encode_prefixes([text for text in texts if text not in ids_by_text], needs_offsets=False)
        ids_by_text |= {text: encoding.ids for text, encoding in encodings}
        return [ids_by_text[text][: self._token_limit] for text in texts]

    @cached_property
    def _word_cache(self) -> WordCache | None:
        return WordCache(self._backend) if tokenizes_by_word(self._backend) else None

    def count_characters(self, texts: list[str]) -> list[CharacterCounts]:
        """Count the characters of each text's first tokens, except whitespace."""
        counts_by_text = {}
        for text, encoding in self._encode_prefixes(texts, needs_offsets=True):
            known_count = unknown_count = 0
            ids = encoding.ids[: self._token_limit]
            for token_id, token, (start, end) in zip(ids, encoding.tokens, encoding.offsets, strict=False):
                if token_id == self._unknown_id:
                    unknown_count += end - start
                else:
                    known_count += len(token.strip(WORD_MARKER))
            counts_by_text[text] = CharacterCounts(known_count, unknown_count)
        return [counts_by_text[text] for text in texts]

    def _encode_prefixes(self, texts: list[str], needs_offsets: bool) -> Iterator[tuple[str, Encoding]]:
        """Yield each distinct text once, in any order, with an encoding whose first tokens are final."""
        pending, prefix_length = list(dict.fromkeys(texts)), self._initial_prefix_length
        while pending:
            incomplete = []
            for batch in _split_batches(pending, prefix_length):
                is_complete = max(map(len, batch)) <= prefix_length
                # The fast call omits offsets, token strings and word indices.
                encode = (
                    self._backend.encode_batch_fast if is_complete and not needs_offsets else self._backend.encode_batch
                )
                encodings = encode([text[:prefix_length] for text in batch], add_special_tokens=False)
                for text, encoding in zip(batch, encodings, strict=True):
                    if len(text) <= prefix_length or self._has_final_tokens(encoding):
                        yield text, encoding
                    else:
                        incomplete.append(text)
            pending, prefix_length = incomplete, prefix_length * PREFIX_GROWTH_FACTOR

    def _has_final_tokens(self, encoding: Encoding) -> bool:
        """Whether the first tokens are followed by a boundary that no token can span, for any continuation."""
        window = slice(self._token_limit - 1, -MARGIN_TOKENS)
        if len(set(encoding.word_ids[window])) > 1:
            return True
        # Text without spaces, such as Chinese, is one word.
        return isinstance(self._backend.model, Unigram | BPE) and any(
            (left[-1:], right[:1]) not in self._character_pairs for left, right in pairwise(encoding.tokens[window])
        )

    @cached_property
    def _character_pairs(self) -> set[tuple[str, str]]:
        """The characters that are adjacent inside any token."""
        return {pair for token in self._backend.get_vocab() for pair in pairwise(token)}


def _split_batches(texts: list[str], prefix_length: int) -> Iterator[list[str]]:
    batch, character_count = [], 0
    for text in texts:
        batch.append(text)
        character_count += min(len(text), prefix_length)
        if character_count >= BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch
