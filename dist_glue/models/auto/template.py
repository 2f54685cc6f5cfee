"""A tokenizer's special tokens and token types, as an input template."""

from itertools import groupby
from typing import Any

from dist_glue.data.encoding import InputTemplate


def create_tokenizer_template(tokenizer: Any, text_count: int, token_type_offset: int) -> InputTemplate:
    """`token_type_offset` is added to the ids of type 1. It is 0 if the model has no token types."""
    encoding = tokenizer.backend_tokenizer.encode(*["a", "b"][:text_count])
    special_ids: list[tuple[int, ...]] = [()] * (text_count + 1)  # before each text, and after the last
    text_offsets: list[int] = []
    tokens = zip(encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True)
    for text_index, group in groupby(tokens, key=lambda token: token[0]):
        pairs = [(token_id, token_type_offset * bool(type_id)) for _, token_id, type_id in group]
        if text_index is None:
            special_ids[len(text_offsets)] = tuple(token_id + offset for token_id, offset in pairs)
        else:
            text_offsets.append(pairs[0][1])
    if text_count == 2 and not special_ids[1]:  # most decoders have no pair format, and would see one text
        separator_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        special_ids[1] = (separator_id,) if separator_id is not None else tuple(tokenizer.encode("\n"))
    return InputTemplate(tuple(special_ids[:-1]), special_ids[-1], tuple(text_offsets))
