from support.launching import SMALL

from dist_glue.data.tasks import GLUE
from dist_glue.models.loading import PretrainedWeights


def test_row_matches_tokenized_full_text_and_longer_field_is_truncated_first():
    pretrained, long_text, short_text = PretrainedWeights(SMALL), "It rained, and rained. " * 30, "It's wet."

    def encode_row(max_length, truncation):
        dataset = pretrained.encode_texts(GLUE["rte"], ([long_text], [short_text]), max_length, truncation)
        return dataset.input_ids.tolist(), dataset.truncated_row_count

    full_ids = pretrained.tokenizer(f"rte sentence1: {long_text} sentence2: {short_text}").input_ids
    second_field_ids = pretrained.tokenizer(f"sentence2: {short_text}").input_ids
    assert encode_row(512, "longest") == (full_ids, 0)
    assert encode_row(64, "end") == ([*full_ids[:63], 1], 1)
    assert encode_row(64, "longest") == (full_ids[: 64 - len(second_field_ids)] + second_field_ids, 1)
