"""A conversation's pictures and clips to pixels. Their decoders are imported only when one is there."""

import os
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from mlx_minimax_m3.chat.messages import Attachment
from mlx_minimax_m3.chat.prompt import Media
from mlx_minimax_m3.chat.recent import Recent
from mlx_minimax_m3.chat.sizing import Sizing
from mlx_minimax_m3.chat.sources import File, fingerprint
from mlx_minimax_m3.chat.vocabulary import too_long
from mlx_minimax_m3.config import VisionConfig

_CACHE_BYTES = 512 << 20
_THREADS = min(8, os.cpu_count() or 1)
BRACKETS = 2
"""The tokens before and after a picture's slots."""


@dataclass(frozen=True)
class Visual:
    """A decoded picture, or a clip's segments."""

    segments: Sequence[Media]
    times: Sequence[float] = ()
    """For a clip, the second at which each temporal patch starts."""
    notice: str | None = None


class MediaLoader:
    def __init__(self, sizing: Sizing, vision: VisionConfig) -> None:
        self.sizing, self.vision = sizing, vision
        self._recent: Recent[Visual] = Recent(_CACHE_BYTES)

    def load(self, attachments: Sequence[Attachment], used: int, context: int) -> list[Visual]:
        """Decode what fits beside `used` tokens of text. Headers decide that, before any pixels are read."""
        from mlx_minimax_m3.chat.images import image_size

        keys = [_key(attachment) for attachment in attachments]
        loaded = {key: visual for key in keys if (visual := self._recent.get(key))}
        missing = {}
        for key, attachment in zip(keys, attachments, strict=True):
            if attachment.is_video:
                continue
            if key in loaded:
                _, height, width, _ = loaded[key].segments[0].frames.shape
            else:
                width, height = self.sizing.fit(image_size(attachment.source), attachment)
                missing[key] = attachment
            used += self.sizing.tokens((width, height)) + BRACKETS
            if used > context:
                raise too_long(used, context)
        # Pillow releases the interpreter's lock while it decodes and resizes.
        with ThreadPoolExecutor(_THREADS) as pool:
            run = pool.map if len(missing) > 1 else map
            loaded.update(zip(missing, run(self._picture, missing, missing.values()), strict=True))
        return [loaded[key] for key in keys]

    def _picture(self, key: Hashable, attachment: Attachment) -> Visual:
        from mlx_minimax_m3.chat.images import read_image

        image = read_image(attachment.source, lambda size: self.sizing.fit(size, attachment))
        visual = Visual([Media(np.asarray(image)[None])])
        if isinstance(attachment.source, File):
            self._recent.put(key, visual, visual.segments[0].frames.nbytes)
        return visual


def _key(attachment: Attachment) -> Hashable:
    source = attachment.source
    return replace(attachment, source=fingerprint(source) if isinstance(source, File) else id(source))
