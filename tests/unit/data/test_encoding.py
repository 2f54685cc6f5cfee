"""Token ids from a prefix of each text, and unreadable rows."""

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer

from dist_glue.data.encoding import InputTemplate, describe_unreadable, encode_texts
from dist_glue.data.tokenization import PrefixTokenizer
from dist_glue.models.loading import PretrainedWeights

SINGLE_TEXT_TEMPLATE = InputTemplate(prefixes=((7, 8, 9),), suffix=(1,), text_offsets=(0,))
PAIR_TEMPLATE = InputTemplate(prefixes=((7, 8), (9,)), suffix=(1,), text_offsets=(0, 0))
FRAGMENTS = [
    *("the ", "internationalization", "a", "ab", "-", "0", ".", "'s", "<extra_id_12>", "</s>"),
    *(" ", "\n", "\r\n", "\x0b", "\u200b", "\u3000", "▁", "\u0301", "ﬁ", "½", "好", "，", "😀", "да"),
]
LONG_TEXTS = st.lists(
    st.tuples(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=4), st.sampled_from([1, 3, 40, 301])),
    max_size=8,
).map(lambda runs: "".join("".join(fragments) * count for fragments, count in runs))


@pytest.fixture(scope="module")
def unigram_tokenizer(tiny_model):
    return PretrainedWeights(tiny_model).tokenizer


@pytest.fixture(scope="module")
def bpe_tokenizer(tmp_path_factory):
    tokenizer = ByteLevelBPETokenizer()
    texts = [fragment * 9 for fragment in FRAGMENTS] * 2
    tokenizer.train_from_iterator(texts, special_tokens=["</s>", "<extra_id_12>"], show_progress=False)
    tokenizer.save(path := str(tmp_path_factory.mktemp("bpe") / "tokenizer.json"))
    return transformers.TokenizersBackend(tokenizer_file=path)


class CountingBackend:
    def __init__(self, backend):
        self.backend, self.character_count = backend, 0

    def __getattr__(self, name):
        def count_and_encode(texts, **options):
            self.character_count += sum(map(len, texts))
            return getattr(self.backend, name)(texts, **options)

        return count_and_encode if name.startswith("encode_batch") else getattr(self.backend, name)


@given(st.lists(LONG_TEXTS, min_size=1, max_size=3), st.sampled_from([1, 5, 32, 100]))
@example(["a" * 1001, "-" * 1003, " " * 5000 + "end", "好" * 5000 + " end"], 5)
@settings(derandomize=True, max_examples=200, deadline=None)
def test_prefix_token_ids_match_complete_text(unigram_tokenizer, bpe_tokenizer, texts, token_limit):
    for tokenizer in (unigram_tokenizer, bpe_tokenizer):
        expected = [ids[:token_limit] for ids in tokenizer(texts, add_special_tokens=False).input_ids]
        assert PrefixTokenizer(tokenizer, token_limit).tokenize_texts(texts) == expected


@pytest.mark.parametrize("sentence", ["It rained, and rained. ", "no,spaces;at.all/", "mixed 好 text "])
def test_tokenized_character_count_is_independent_of_truncated_text(unigram_tokenizer, monkeypatch, sentence):
    backend = CountingBackend(unigram_tokenizer.backend_tokenizer)
    monkeypatch.setattr(type(unigram_tokenizer), "backend_tokenizer", backend)
    dataset = encode_texts(
        SINGLE_TEXT_TEMPLATE, ([f"{index} {sentence * 5000}" for index in range(10)],), unigram_tokenizer, 32, "longest"
    )
    assert dataset.truncated_row_count == 10 and dataset.lengths.tolist() == [32] * 10
    assert 0 < backend.character_count < 10 * 1000


def test_unreadable_rows_are_detected_by_character_count(unigram_tokenizer):
    unreadable = ["", " \n", "\u200b", "我不喜欢这盏灯", "😀😀", "❤️", "很好用，推荐! ok", "so " + "好" * 3000]
    readable = ["fine", "?", "I love it 😍😍😍", "naïve café {x}", "The word 好 means good"]
    dataset = encode_texts(SINGLE_TEXT_TEMPLATE, (unreadable + readable,), unigram_tokenizer, 32, "longest")
    assert dataset.unreadable_rows.tolist() == [True] * len(unreadable) + [False] * len(readable)
    pair_dataset = encode_texts(
        PAIR_TEMPLATE, (["", "", "好好好"], ["", "one text", "a"]), unigram_tokenizer, 32, "longest"
    )
    assert pair_dataset.unreadable_rows.tolist() == [True, False, True]


def test_training_warning_counts_rows_and_names_multilingual_model(unigram_tokenizer):
    def describe_texts(*text_lists):
        return describe_unreadable(
            "task", [encode_texts(SINGLE_TEXT_TEMPLATE, (texts,), unigram_tokenizer, 64, "end") for texts in text_lists]
        )

    english = "The drill is quite good, and I have used it on most days since it came"
    message = describe_texts([english] * 50 + ["我不喜欢这盏灯"] * 15, [english] * 10 + ["我不喜欢这盏灯"] * 5)
    assert "can't read 20 of 80 rows" in message and "--model intfloat/multilingual-e5-base" in message
    assert "of the tokens are unknown" in describe_texts(["Это очень хороший товар, я доволен покупкой"], [])
    assert describe_texts([english] * 9 + [f"{english} 😀"], []) is None
