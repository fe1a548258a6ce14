"""Embeddings of pictures and clips, computed in bounded batches and remembered by their pixels."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from mlx_minimax_m3.chat.prompt import Placement
from mlx_minimax_m3.model.model import Model

# About 70 pictures of 576 tokens at full size.
_REMEMBERED_BYTES = 512 << 20
# Tokens in one pass of the tower. A larger picture goes through alone.
_BATCH_TOKENS = 2048


class Sight:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._seen: OrderedDict[bytes, mx.array] = OrderedDict()
        self._bytes = 0

    def between(self, media: Sequence[Placement], start: int, end: int) -> list[tuple[np.ndarray, mx.array]]:
        """What `Model.embed` needs for positions `start` to `end` of a prompt."""
        wanted = [place for place in media if place.slots[0] < end and place.slots[-1] >= start]
        unseen = {place.media.digest: place for place in wanted if place.media.digest not in self._seen}
        for batch in _batches(list(unseen.values())):
            self._encode(batch)
        found = []
        for place in wanted:
            self._seen.move_to_end(place.media.digest)
            first, last = np.searchsorted(place.slots, [start, end]).tolist()
            if first < last:
                found.append((place.slots[first:last] - start, self._seen[place.media.digest][first:last]))
        while self._bytes > _REMEMBERED_BYTES and len(self._seen) > 1:
            self._bytes -= self._seen.popitem(last=False)[1].nbytes
        return found

    def _encode(self, batch: Sequence[Placement]) -> None:
        embeddings = self._model.see([place.media.frames for place in batch])
        ends = np.cumsum([len(place.slots) for place in batch]).tolist()
        # A gather copies. A slice would keep the whole batch alive for as long as any picture of it.
        pieces = [embeddings[mx.arange(start, end)] for start, end in zip([0, *ends], ends, strict=False)]
        mx.eval(pieces)
        for place, piece in zip(batch, pieces, strict=True):
            self._seen[place.media.digest] = piece
            self._bytes += piece.nbytes


def _batches(media: Sequence[Placement]) -> Iterator[list[Placement]]:
    batch: list[Placement] = []
    for place in media:
        if batch and sum(len(other.slots) for other in [*batch, place]) > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(place)
    if batch:
        yield batch
