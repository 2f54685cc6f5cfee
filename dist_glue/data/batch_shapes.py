"""The tensor sizes of a micro-batch: exact on a CPU, and rounded on a GPU so that an epoch needs few CUDA graphs."""

from dataclasses import dataclass, replace

import numpy as np

# An exact bucket's minimum row length, as a fraction of its maximum. It trades padding against kernel calls.
BUCKET_LENGTH_FRACTION = 0.75
# A second rounded bucket doubles attention's kernels, so it must remove at least this many slots.
MIN_SAVED_SLOTS = 4096


@dataclass(frozen=True)
class BatchShape:
    token_count: int
    buckets: tuple[tuple[int, int], ...]  # (row count, length) of each padded attention batch
    is_padded: bool = False  # whether the last token is padding; padding rows of one token may also be appended

    @property
    def row_count(self) -> int:
        return sum(row_count for row_count, _ in self.buckets)

    @property
    def max_length(self) -> int:
        return max(length for _, length in self.buckets)

    @property
    def slot_count(self) -> int:
        return sum(row_count * length for row_count, length in self.buckets)

    @property
    def is_dense(self) -> bool:
        """Whether the packed tokens fill every bucket without padding."""
        return not self.is_padded and self.token_count == self.slot_count

    def extend_rows(self, added_length: int) -> "BatchShape":
        buckets = tuple((row_count, length + added_length) for row_count, length in self.buckets)
        return replace(self, token_count=self.token_count + self.row_count * added_length, buckets=buckets)


def compute_exact_shape(lengths: np.ndarray, added_length: int = 0) -> BatchShape:
    """Return a shape without padding tokens. Any order of `lengths` is valid; descending minimizes the bucket count.

    `added_length` is the number of tokens that the network prepends to each row. The shape excludes them.
    """
    buckets: list[tuple[int, int]] = []
    for length in (lengths + added_length).tolist():
        if buckets and BUCKET_LENGTH_FRACTION * buckets[-1][1] <= length <= buckets[-1][1]:
            buckets[-1] = (buckets[-1][0] + 1, buckets[-1][1])
        else:
            buckets.append((1, length))
    return BatchShape(int((lengths + added_length).sum()), tuple(buckets)).extend_rows(-added_length)


def compute_rounded_shape(lengths: np.ndarray, added_length: int = 0) -> BatchShape:
    """Return one or two buckets, whose lengths are multiples of 32 so that fused attention never copies its bias."""
    row_count = round_up_count(len(lengths), preferred_multiple=8)
    lengths = np.concatenate([lengths, np.ones(row_count - len(lengths), np.int64)]) + added_length
    long_row_count = round_up(1 + row_count // 8, 8)
    long_length, short_length = (
        round_up_length(int(part.max(initial=1))) for part in (lengths, lengths[long_row_count:])
    )
    buckets: tuple[tuple[int, int], ...] = ((row_count, long_length),)
    if (row_count - long_row_count) * (long_length - short_length) >= MIN_SAVED_SLOTS:
        buckets = ((long_row_count, long_length), (row_count - long_row_count, short_length))
    unpadded_count = int(lengths.sum())
    # Each padding token needs a masked slot.
    slot_count = BatchShape(unpadded_count, buckets).slot_count
    token_count = min(round_up_count(max(unpadded_count + 1, 64), preferred_multiple=256), slot_count)
    return BatchShape(token_count, buckets, is_padded=token_count > unpadded_count).extend_rows(-added_length)


def round_up_count(count: int, preferred_multiple: int) -> int:
    """Round up to `preferred_multiple`, adjusted so that each power of two has two to eight sizes."""
    power = 2 ** (count.bit_length() - 1)
    return round_up(count, max(1, power // 8, min(preferred_multiple, power // 2)))


def round_up_length(length: int) -> int:
    """Round up to 32, 64, 96, 128, 192, 256, 384 and so on."""
    return round_up(length, max(32, 2 ** (length.bit_length() - 1) // 2))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
