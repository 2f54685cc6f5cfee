"""The format of messages between ranks: a JSON header, then the bytes of each array. Decoding executes no code."""

import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

HEADER_SIZE_BYTES = 8
_TENSOR_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def encode_message(value: Any) -> Tensor:
    """Return a uint8 tensor. `value` may nest None, bool, int, float, str, list, tuple, dict, Tensor and ndarray."""
    buffers: list[np.ndarray] = []

    def encode_item(item: Any) -> Any:
        if isinstance(item, np.generic):
            item = item.item()
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if type(item) in (list, tuple):
            return [type(item).__name__, [encode_item(element) for element in item]]
        if isinstance(item, dict):
            return ["dict", [[encode_item(key), encode_item(element)] for key, element in item.items()]]
        if isinstance(item, Tensor):
            buffers.append(_view_bytes(item.detach().cpu().contiguous()))
            return ["tensor", str(item.dtype), list(item.shape)]
        if isinstance(item, np.ndarray) and item.dtype.kind in "biufcSU":
            buffers.append(np.ascontiguousarray(item).reshape(-1).view(np.uint8))
            return ["array", item.dtype.str, list(item.shape)]
        raise TypeError(f"a message between ranks cannot contain a value of type {type(item).__name__}")

    header = json.dumps(encode_item(value)).encode()
    prefix = np.frombuffer(len(header).to_bytes(HEADER_SIZE_BYTES, "little") + header, np.uint8)
    return torch.from_numpy(np.concatenate([prefix, *buffers]))


def decode_message(message: Tensor) -> Any:
    """Tensors are on the CPU, and don't alias `message`. Trailing bytes are ignored."""
    remaining = message.numpy()

    def read_bytes(byte_count: int) -> np.ndarray:
        nonlocal remaining
        chunk, remaining = remaining[:byte_count], remaining[byte_count:]
        return chunk

    def decode_item(item: Any) -> Any:
        match item:
            case ["list", elements]:
                return [decode_item(element) for element in elements]
            case ["tuple", elements]:
                return tuple(decode_item(element) for element in elements)
            case ["dict", pairs]:
                return {decode_item(key): decode_item(element) for key, element in pairs}
            case ["tensor", dtype, shape]:
                tensor = torch.empty(shape, dtype=_TENSOR_DTYPES[dtype])
                _view_bytes(tensor)[:] = read_bytes(tensor.nbytes)
                return tensor
            case ["array", dtype, shape]:
                chunk = read_bytes(math.prod(shape) * np.dtype(dtype).itemsize)
                return np.frombuffer(chunk, dtype).reshape(shape).copy()
        return item

    header_size = int.from_bytes(read_bytes(HEADER_SIZE_BYTES).tobytes(), "little")
    return decode_item(json.loads(read_bytes(header_size).tobytes()))


def _view_bytes(contiguous_tensor: Tensor) -> np.ndarray:
    """NumPy has no bf16, so the tensor is reinterpreted first."""
    return contiguous_tensor.as_strided((contiguous_tensor.numel(),), (1,)).view(torch.uint8).numpy()
