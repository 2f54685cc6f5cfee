"""Locates the tensors in a `torch.save` file. `torch.load` can't read part of one from before torch 1.6."""

import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
ZIP_SIGNATURE = b"PK\x03\x04"
ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field, which follow it
LEGACY_PREAMBLE_COUNT = 3  # pickles: a magic number, a version and the system's sizes
LEGACY_STORAGE_HEADER_BYTES = 8


class TensorLocation(NamedTuple):
    offset: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # None: contiguous


class _TensorReference(NamedTuple):
    storage_key: str
    storage_offset: int  # in elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _ReferenceUnpickler(pickle.Unpickler):
    """Builds references in place of tensors. It imports nothing, so a file can't run code."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.storages: dict[str, tuple[torch.dtype, int]] = {}  # the dtype and the element count, by key

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _TensorReference(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, where only tensors are expected")

    def persistent_load(self, identifier: Any) -> str:
        _, dtype, key, _, element_count = identifier[:5]
        self.storages[key] = (dtype, element_count)
        return key


def index_pickled_tensors(path: Path) -> dict[str, TensorLocation]:
    """Return the float tensors' locations by key."""
    with path.open("rb") as stream:
        read_index = (
            _read_zip_index if stream.peek(len(ZIP_SIGNATURE)).startswith(ZIP_SIGNATURE) else _read_legacy_index
        )
        references, storages, storage_offsets = read_index(stream)
    locations = {}
    for key, reference in references.items():
        if isinstance(reference, _TensorReference) and (dtype := storages[reference.storage_key][0]).is_floating_point:
            offset = storage_offsets[reference.storage_key] + reference.storage_offset * dtype.itemsize
            locations[key] = TensorLocation(offset, dtype, reference.shape, reference.strides)
    return locations


# The pickled dictionary, each storage's dtype and element count, and each storage's offset in bytes.
_Index = tuple[dict[str, Any], dict[str, tuple[torch.dtype, int]], dict[str, int]]


def _read_zip_index(stream: IO[bytes]) -> _Index:
    with zipfile.ZipFile(stream) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        with archive.open(entries["data.pkl"]) as pickled:
            references = (unpickler := _ReferenceUnpickler(pickled)).load()
    offsets = {}
    for key in unpickler.storages:
        if (entry := entries[f"data/{key}"]).compress_type != zipfile.ZIP_STORED:
            raise ValueError("its tensors are compressed, which `torch.save` never does")
        stream.seek(entry.header_offset)
        field_lengths = ZIP_ENTRY_HEADER.unpack(stream.read(ZIP_ENTRY_HEADER.size))
        offsets[key] = stream.tell() + sum(field_lengths)
    return references, unpickler.storages, offsets


def _read_legacy_index(stream: IO[bytes]) -> _Index:
    """The dictionary is followed by the list of storage keys, and then by the storages in that order."""
    for _ in range(LEGACY_PREAMBLE_COUNT):
        _ReferenceUnpickler(stream).load()
    references = (unpickler := _ReferenceUnpickler(stream)).load()
    keys = _ReferenceUnpickler(stream).load()
    offsets, offset = {}, stream.tell()
    for key in keys:
        dtype, element_count = unpickler.storages[key]
        offsets[key] = offset + LEGACY_STORAGE_HEADER_BYTES
        offset = offsets[key] + element_count * dtype.itemsize
    return references, unpickler.storages, offsets
