"""The format of messages between ranks."""

from pathlib import Path

import numpy as np
import pytest
import torch

from dist_glue.distributed.messages import decode_message, encode_message


def test_message_round_trip_keeps_types_and_values():
    builtins = {"a": [None, True, 2**70, float("inf"), "é\ud800"], "b": ("list", ["tuple", ()]), "c": {}}
    tensors = [
        torch.arange(6).reshape(2, 3).T,
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.tensor([True, False, True]),
        torch.empty(0, 4),
        torch.nn.Parameter(torch.arange(10.0))[2:9:3],
    ]
    arrays = [np.arange(6, dtype=np.int16).reshape(2, 3).T, np.zeros((0, 2)), np.array(np.nan), np.array(["ab", "c"])]
    decoded = decode_message(encode_message((builtins, tensors, arrays, np.float32(0.5))))
    assert (decoded[0], decoded[3]) == (builtins, 0.5)
    torch.testing.assert_close(decoded[1], tensors, rtol=0, atol=0)
    for actual, expected in zip(decoded[2], arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("value", [Path(), {1}, np.array([None]), [torch.float32]])
def test_message_rejects_other_types(value):
    with pytest.raises(TypeError, match="cannot contain"):
        encode_message(value)
