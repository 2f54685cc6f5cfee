"""Tensors in a weights file. They are read, not mapped: a mapped file that is truncated kills the process."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dist_glue.errors import UserError
from dist_glue.models.model_files import PinnedFile
from dist_glue.models.pickle_index import TensorLocation, index_pickled_tensors

CHUNK_SIZE = 3 * 2**17  # elements; a chunk stays in the CPU's cache while it is converted
MAX_HEADER_BYTES = 10**8  # safetensors' limit
SAFETENSORS_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class FileTensor:
    """Each method returns the file's dtype. Those that read some rows require `is_contiguous`."""

    file: PinnedFile
    location: TensorLocation

    @property
    def is_contiguous(self) -> bool:
        return self.location.strides in (None, _compute_strides(self.location.shape))

    @property
    def byte_count(self) -> int:
        """From the first element to the last."""
        shape, strides = self.location.shape, self.location.strides or _compute_strides(self.location.shape)
        last_index = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return (last_index + 1) * self.location.dtype.itemsize if math.prod(shape) else 0

    def read_tensor(self) -> Tensor:
        offset, dtype, shape, strides = self.location
        values = torch.empty(self.byte_count // dtype.itemsize, dtype=dtype)
        with self._open_file() as descriptor:
            self._read_bytes(descriptor, _view_bytes(values), offset)
        return values.as_strided(shape, strides or _compute_strides(shape))

    def read_rows(self, indices: Sequence[int]) -> Tensor:
        offset, dtype, shape, _ = self.location
        rows, row_bytes = torch.empty(len(indices), *shape[1:], dtype=dtype), self.byte_count // shape[0]
        buffer = _view_bytes(rows)
        with self._open_file() as descriptor:
            for position, index in enumerate(indices):
                if not 0 <= index < shape[0]:
                    raise IndexError(f"row {index} is out of range for a tensor of shape {shape}")
                start = position * row_bytes
                self._read_bytes(descriptor, buffer[start : start + row_bytes], offset + index * row_bytes)
        return rows

    def iterate_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield consecutive rows in one reused buffer. The file is known to be unchanged only after the last."""
        offset, dtype, shape, _ = self.location
        row_bytes, chunk_row_count = self.byte_count // shape[0], max(1, CHUNK_SIZE // math.prod(shape[1:]))
        chunk = torch.empty(min(chunk_row_count, shape[0]), *shape[1:], dtype=dtype)
        buffer = _view_bytes(chunk)
        with self._open_file() as descriptor:
            for start in range(0, shape[0], chunk_row_count):
                row_count = min(chunk_row_count, shape[0] - start)
                self._read_bytes(descriptor, buffer[: row_count * row_bytes], offset + start * row_bytes)
                yield slice(start, start + row_count), chunk[:row_count]

    def has_equal_values(self, other: "FileTensor") -> bool:
        if self.location.shape != other.location.shape:
            return False
        if not (self.is_contiguous and other.is_contiguous):
            return torch.equal(self.read_tensor(), other.read_tensor())
        chunks = zip(self.iterate_chunks(), other.iterate_chunks(), strict=True)
        return all(torch.equal(chunk, other_chunk) for (_, chunk), (_, other_chunk) in chunks)

    def start_readahead(self) -> None:
        """Have the kernel load the tensor into the page cache in the background."""
        with self._open_file() as descriptor:
            os.posix_fadvise(descriptor, self.location.offset, self.byte_count, os.POSIX_FADV_WILLNEED)

    @contextmanager
    def _open_file(self) -> Iterator[int]:
        self.file.check_unchanged()
        with self.file.path.open("rb", buffering=0) as stream:
            yield stream.fileno()
        self.file.check_unchanged()

    def _read_bytes(self, descriptor: int, buffer: memoryview, offset: int) -> None:
        while buffer:  # one call reads at most 2 GiB
            if not (byte_count := os.preadv(descriptor, [buffer], offset)):
                raise self.file.create_changed_error()
            buffer, offset = buffer[byte_count:], offset + byte_count


def index_tensors(file: PinnedFile) -> dict[str, FileTensor]:
    """Return the file's float tensors by key, without reading their values."""
    index_file = index_pickled_tensors if file.path.suffix == ".bin" else _index_safetensors
    try:
        tensors = {key: FileTensor(file, location) for key, location in index_file(file.path).items()}
    except OSError:
        raise
    except Exception as error:  # a parser raises many types on arbitrary bytes
        raise UserError(f"{file.path} is damaged: {error}") from None
    required_bytes = max((tensor.location.offset + tensor.byte_count for tensor in tensors.values()), default=0)
    if (file_bytes := file.path.stat().st_size) < required_bytes:
        raise UserError(f"{file.path} is damaged: it has {file_bytes:,} bytes, and its tensors need {required_bytes:,}")
    return tensors


def _index_safetensors(path: Path) -> dict[str, TensorLocation]:
    """The library doesn't expose offsets."""
    with path.open("rb") as stream:
        if (header_bytes := int.from_bytes(stream.read(8), "little")) > MAX_HEADER_BYTES:
            raise ValueError("it doesn't start with a safetensors header")
        header, data_offset = json.loads(stream.read(header_bytes)), stream.tell()
    return {
        key: TensorLocation(data_offset + entry["data_offsets"][0], dtype, tuple(entry["shape"]))
        for key, entry in header.items()
        if key != "__metadata__" and (dtype := SAFETENSORS_DTYPES.get(entry["dtype"]))
    }


def _compute_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def _view_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
