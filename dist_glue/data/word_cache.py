"""Tokenizes each distinct word once, for tokenizers whose tokens depend on one word alone."""

import json
from itertools import chain
from typing import Any

MAX_WORD_COUNT = 100_000  # about 20 MB
WORD_SPLITTERS = ("WhitespaceSplit", "BertPreTokenizer")
CHARACTER_NORMALIZERS = ("Precompiled", "BertNormalizer", "Lowercase")  # on ASCII, they look at no neighbour


def _list_steps(component: Any, sequence_key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    definition = json.loads(component.__getstate__())
    return definition.get(sequence_key, [definition])


def tokenizes_by_word(backend: Any) -> bool:
    """Whether the ids of printable ASCII text are the concatenated ids of its space-separated words."""
    splitter, *later_steps = _list_steps(backend.pre_tokenizer, "pretokenizers") or [{"type": None}]
    return (
        splitter["type"] in WORD_SPLITTERS
        and all(step["type"] == "Metaspace" and step["prepend_scheme"] == "always" for step in later_steps)
        and all(step["type"] in CHARACTER_NORMALIZERS for step in _list_steps(backend.normalizer, "normalizers"))
        and not any(" " in token.content for token in backend.get_added_tokens_decoder().values())
    )


class WordCache:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._ids_by_word: dict[str, list[int]] = {}

    def tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        """`texts` are printable ASCII."""
        if len(self._ids_by_word) > MAX_WORD_COUNT:
            self._ids_by_word.clear()
        words_by_text = [text.split() for text in texts]
        new_words = list(set(chain.from_iterable(words_by_text)).difference(self._ids_by_word))
        encodings = self._backend.encode_batch_fast(new_words, add_special_tokens=False)
        self._ids_by_word.update(zip(new_words, (encoding.ids for encoding in encodings), strict=True))
        get_ids = self._ids_by_word.__getitem__
        return [list(chain.from_iterable(map(get_ids, words))) for words in words_by_text]
