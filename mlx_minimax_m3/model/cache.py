"""One layer's keys, values and index keys for one sequence."""

from typing import Self

import mlx.core as mx

# Room that is added at least, in tokens. Growth is by a share of the size, so its copies cost constant time a token.
_MIN_GROWTH = 256
_GROWTH_SHARE = 8


def capacity_for(tokens: int, block_size: int) -> int:
    """The rows that a cache allocates when it must grow to hold `tokens`."""
    return -(-(tokens + max(_MIN_GROWTH, tokens // _GROWTH_SHARE)) // block_size) * block_size


class LayerCache:
    """Buffers [heads, capacity, width] of whole blocks, and the number of rows in use.

    The first buffer holds keys then values, and a sparse layer's second holds index keys. No view of a buffer
    may outlive a step: while one lives, MLX copies the whole buffer to append to it.
    """

    def __init__(self, block_size: int, bits: int | None = None) -> None:
        self.block_size = block_size
        self.bits = bits
        self.state: list[mx.array] = []
        self.offset = 0
        self.capacity = 0

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.state)

    def append(self, *rows: mx.array) -> None:
        """Add [heads, rows, width] to each buffer."""
        end = self.offset + rows[0].shape[1]
        if end > self.capacity:
            self.resize(capacity_for(end, self.block_size))
        if not self.state:
            self.state = [mx.zeros((len(new), self.capacity, new.shape[2]), new.dtype) for new in rows]
        for buffer, new in zip(self.state, rows, strict=True):
            buffer[:, self.offset : end] = new
        self.offset = end

    def resize(self, capacity: int) -> None:
        """Move the rows in use to new buffers. Evaluate layer by layer, or every layer is held twice."""
        padding = [(0, 0), (0, capacity - self.offset), (0, 0)]
        self.state = [mx.pad(buffer[:, : self.offset], padding) for buffer in self.state]
        self.capacity = capacity

    def fork(self, length: int, capacity: int | None = None) -> Self:
        """An independent copy of the first `length` tokens."""
        copy = type(self)(self.block_size, self.bits)
        copy.state, copy.offset = self.state, length
        copy.resize(capacity or capacity_for(length, self.block_size))
        return copy


Cache = list[LayerCache]
