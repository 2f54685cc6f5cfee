"""Tokenizing word by word gives the tokenizer's own ids."""

import random
import string

import pytest
from support.launching import SMALL
from support.networks import load_pretrained
from tokenizers import ByteLevelBPETokenizer, Tokenizer, normalizers

from dist_glue.data import word_cache
from dist_glue.data.tokenization import MIN_WORD_CACHE_TEXT_COUNT, PrefixTokenizer
from dist_glue.data.word_cache import tokenizes_by_word

PIECES = [
    *string.printable,
    *[" "] * 30,
    "</s>",
    "<extra_id_0>",
    "[SEP]",
    "the",
    "Unbelievable",
    "n't",
    "é",
    "\u0301",
    "猫",
]
TOKEN_LIMIT = 24


@pytest.mark.parametrize("model", [SMALL, "sentence-transformers/all-MiniLM-L6-v2"])
def test_cached_words_give_ids_of_whole_text(model, monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_WORD_COUNT", 100)
    tokenizer, generator = load_pretrained(model).tokenizer, random.Random(0)
    assert tokenizes_by_word(tokenizer.backend_tokenizer)
    prefix_tokenizer = PrefixTokenizer(tokenizer, TOKEN_LIMIT)
    for _ in range(3):
        texts = [
            "".join(generator.choices(PIECES, k=generator.randrange(30))) for _ in range(MIN_WORD_CACHE_TEXT_COUNT)
        ]
        expected = [ids[:TOKEN_LIMIT] for ids in tokenizer(texts, add_special_tokens=False).input_ids]
        assert prefix_tokenizer.tokenize_texts(texts) == expected


def test_tokenizers_that_look_across_spaces_are_not_cached():
    definition = load_pretrained(SMALL).tokenizer.backend_tokenizer.to_str()
    with_phrase, with_replacement = Tokenizer.from_str(definition), Tokenizer.from_str(definition)
    with_phrase.add_tokens(["New York"])
    with_replacement.normalizer = normalizers.Replace("a b", "c")
    byte_level = Tokenizer.from_str(ByteLevelBPETokenizer().to_str())
    assert not any(map(tokenizes_by_word, (with_phrase, with_replacement, byte_level)))
