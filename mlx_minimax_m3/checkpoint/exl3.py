"""EXL3's trellis codes to plain weights.

A tile of 16 x 16 weights is a ring of 256 b bits. Weight t hashes the 16 bits that end at bit (t + 1) b.
The tiles form Q [in, out], and the matrix is diag(suh) H Q H diag(svh), with H made of Hadamard blocks.
"""

from functools import cache

import mlx.core as mx
import numpy as np

TILE = 16
BLOCK = 128
CODEBOOKS = ("", "mcg", "mul1")
"""By the marker tensor that a module carries."""


def decode(trellis: mx.array, suh: mx.array, svh: mx.array, codebook: str) -> mx.array:
    """int16 [in / 16, out / 16, 16 b] and its scales to FP32 [out, in]."""
    tiles_in, tiles_out, width = trellis.shape
    # Words are stored as little-endian pairs of halves, and the ring runs from each word's high bit.
    halves = trellis.view(mx.uint16).astype(mx.uint32)
    ring = halves.reshape(tiles_in, tiles_out, -1, 2)[..., ::-1].reshape(halves.shape)
    pairs = (mx.roll(ring, 1, axis=-1) << 16) | ring
    last, shift = (mx.array(part) for part in _windows(width // TILE))
    # With the tile's place first, each gather moves whole rows of tiles.
    states = (mx.contiguous(pairs.transpose(2, 1, 0))[last] >> shift[:, None, None]) & 0xFFFF
    q = mx.take_along_axis(mx.array(_values(codebook)), states.flatten(), axis=0)
    q = q.reshape(TILE, TILE, tiles_out, tiles_in).transpose(3, 1, 2, 0).reshape(len(suh), -1, BLOCK)
    q = (mx.hadamard_transform(q).reshape(len(suh), -1) * svh).T
    return mx.hadamard_transform(q.reshape(len(svh), -1, BLOCK)).reshape(len(svh), -1) * suh


@cache
def _windows(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """For each [out, in] place of a tile: the half in which its state ends, and the bits after that end."""
    t = np.arange(TILE * TILE)
    lane, slot = divmod(t, 8)
    place = (lane // 4 + 8 * (slot // 4)) * TILE + 2 * (lane % 4) + np.array([0, 1, 8, 9])[slot % 4]
    end = (np.argsort(place) + 1) * bits
    return ((end - 1) // 16).astype(np.uint32), (-end % 16).astype(np.uint32)


@cache
def _values(codebook: str) -> np.ndarray:
    """The weight for each of the 65,536 states, rounded as the FP16 arithmetic of the format rounds it."""
    states = np.arange(1 << 16, dtype=np.uint32)
    if codebook == "mul1":
        total = (states * np.uint32(0x83DCD12D)).view(np.uint8).reshape(-1, 4).sum(axis=1)
        slope, offset = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(np.float64)
        values = (1024 + total) * slope + offset
    else:
        multiplier, increment = (0xCBAC1FED, 0) if codebook == "mcg" else (89226354, 64248484)
        mixed = (states * np.uint32(multiplier) + np.uint32(increment)) & 0x8FFF8FFF ^ 0x3B603B60
        values = mixed.view(np.float16).reshape(-1, 2).astype(np.float64).sum(axis=1)
    return values.astype(np.float16).astype(np.float32)
