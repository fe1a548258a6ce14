"""Random training pictures: one shape on a plain light background, or something else."""

import io
import math
import random
import string
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from transformers.models.minimax_m3_vl.image_processing_minimax_m3_vl import smart_resize

from scripts.demo.tokenizer import MAX_PIXELS

SHAPES = ("circle", "square", "triangle")
OTHER = len(SHAPES)
SHADES = {
    "red": "ff0000 dc2828 c81e1e e74c3c dc143c b22222 f44336 ff4646 c00000 d62728 a50a0a",
    "orange": "ffa500 ff8c00 ff7f0e f39c12 e67e22 ff9800 ff7800 f0963c ff6e14",
    "yellow": "ffff00 ffd700 f1c40f ffeb3b f0dc28 e6d21e fae650 dcdc00",
    "green": "008000 00ff00 2ca02c 2ecc71 28b43c 006400 4caf50 00c800 228b22 32cd32 78c850 1e9650",
    "blue": "0000ff 1f77b4 3498db 2850dc 000080 1e90ff 4169e1 2196f3 1e3cc8 0000b4 64aaf0 00c8f0",
    "purple": "800080 9b59b6 9467bd 8a2be2 9c27b0 663399 a020f0 8c32b4 9400d3 be28d2",
    "pink": "ffc0cb ff69b4 ff1493 f48fb1 e377c2 ffaac8 f078aa",
    "brown": "8b4513 a0522d 795548 654321 964b00 8c564b 825028",
    "black": "000000 000000 141414 1e1e1e 282828",
    "gray": "808080 696969 a0a0a0 969696 787878 aaaaaa",
}
COLORS = tuple(SHADES)
Color = tuple[int, ...]
Point = tuple[float, float]


class Sample(NamedTuple):
    frames: np.ndarray
    """uint8 [pairs of frames, height, width, 3], resized. A pair is held as its first frame."""
    shape: int
    color: int


def sample(rng: random.Random, small: float) -> Sample:
    """`small` is the share of canvases below the processor's limit, which are cheaper to learn from."""
    aspect = rng.choice([1, 1, 4 / 3, 3 / 2, 16 / 9, rng.uniform(1, 2), rng.uniform(1, 3)])
    side = rng.uniform(48, 112) if rng.random() < small else rng.uniform(140, 280)
    width, height = rng.sample([round(side * aspect**0.5), round(side / aspect**0.5)], 2)
    target = smart_resize(height, width, max_pixels=MAX_PIXELS)[::-1]
    shape = OTHER if rng.random() < 0.16 else rng.randrange(OTHER)
    color = rng.randrange(len(COLORS))
    paper, ink = _paper(rng), _shade(rng, color)
    frames = []
    for _ in range(rng.randint(2, 4) if rng.random() < 0.03 else 1):
        image = Image.new("RGB", (width, height), paper)
        if shape == OTHER:
            image = rng.choice(_OTHERS)(rng, image)
        else:
            _draw_shape(rng, image, SHAPES[shape], ink)
        if rng.random() < 0.1:
            file = io.BytesIO()
            image.save(file, "JPEG", quality=rng.randint(40, 95))
            image = Image.open(file)
        frames.append(np.asarray(image.resize(target, Image.Resampling.BICUBIC)))
    return Sample(np.stack(frames), shape, color)


def _jitter(rng: random.Random, color: Color, spread: float) -> Color:
    return tuple(min(255, max(0, round(channel + rng.gauss(0, spread)))) for channel in color)


def _shade(rng: random.Random, color: int) -> Color:
    first, second = (bytes.fromhex(code) for code in rng.choices(SHADES[COLORS[color]].split(), k=2))
    mix = rng.choice([0, rng.random()])
    return _jitter(rng, tuple(round(a + mix * (b - a)) for a, b in zip(first, second, strict=True)), 5)


def _any_color(rng: random.Random) -> Color:
    return tuple(rng.randbytes(3))


def _paper(rng: random.Random) -> Color:
    if rng.random() < 0.3:
        return (255, 255, 255)
    return _jitter(rng, (round(rng.triangular(200, 255, 250)),) * 3, rng.choice([0, 5, 13]))


def _turned(points: list[Point], angle: float) -> list[Point]:
    cos, sin = math.cos(angle), math.sin(angle)
    return [(x * cos - y * sin, x * sin + y * cos) for x, y in points]


def _outline(rng: random.Random, shape: str) -> list[Point]:
    if shape == "circle":
        return [(math.cos(step * math.pi / 24), math.sin(step * math.pi / 24)) for step in range(48)]
    if shape == "square":
        angle = rng.choice([0] * 9 + [math.pi / 4, rng.uniform(-0.3, 0.3), rng.uniform(0, math.pi)])
        return _turned([(-1, -1), (1, -1), (1, 1), (-1, 1)], angle)
    if shape == "triangle":
        apex = rng.choice([0, 0, 0, rng.uniform(-1, 1), rng.choice([-1, 1])])
        height = rng.choice([2, 1.73, rng.uniform(1, 3.2)])
        angle = rng.choice([0, 0, 0, rng.randrange(4) * math.pi / 2, rng.uniform(0, math.tau)])
        return _turned([(-1, 0), (1, 0), (apex, -height)], angle)
    spikes, inner = rng.randint(4, 7), rng.uniform(0.3, 0.55)
    return [_turned([(0, -inner if i % 2 else -1)], i * math.pi / spikes)[0] for i in range(2 * spikes)]


def _draw_shape(rng: random.Random, image: Image.Image, shape: str, ink: Color, most: float = 0.97) -> None:
    points = np.array(_outline(rng, shape))
    points -= points.min(axis=0)
    short = min(image.size)
    # Log-uniform sizes favour small shapes, which are the hard ones.
    least = min(max(0.075 * max(image.size), 9), 0.3 * short)
    size = rng.choice([rng.uniform(least, most * short), least * (most * short / least) ** rng.random()])
    points *= size / points.max()
    points += [rng.uniform(0, room) for room in image.size - points.max(axis=0)]
    corners, draw, style = points.ravel().tolist(), ImageDraw.Draw(image), rng.random()
    hollow = style < 0.04 and size > 0.25 * short
    if not hollow:
        draw.polygon(corners, fill=ink)
    if hollow or (style > 0.88 and size > 0.15 * short):
        width = rng.randint(2, 6) if hollow else rng.randint(1, max(1, int(size / 30)))
        draw.line(corners + corners[:4], ink if hollow else _jitter(rng, (0, 0, 0), 20), width, "curve")


def _blank(rng: random.Random, image: Image.Image) -> Image.Image:
    return image if rng.random() < 0.6 else Image.new("RGB", image.size, _any_color(rng))


def _field(rng: random.Random, image: Image.Image, cells: int) -> Image.Image:
    noise = Image.frombytes("RGB", (cells, cells), rng.randbytes(3 * cells * cells))
    noise = noise.convert("L").convert("RGB") if rng.random() < 0.3 else noise
    return noise.resize(image.size, rng.choice([Image.Resampling.BILINEAR] * 3 + [Image.Resampling.NEAREST]))


def _noise(rng: random.Random, image: Image.Image) -> Image.Image:
    noise = _field(rng, image, rng.choice([4, 8, 20, 60, 200]))
    return Image.blend(noise, Image.new("RGB", image.size, (128,) * 3), rng.choice([0, rng.random()]))


def _scene(rng: random.Random, image: Image.Image) -> Image.Image:
    """Stands in for a photograph: shading and texture, sometimes as an object on plain paper."""
    ramp = Image.linear_gradient("L").resize((16, 16)).rotate(rng.randrange(4) * 90)
    scene = ImageOps.colorize(ramp, _any_color(rng), _any_color(rng)).resize(image.size)
    if rng.random() < 0.15:
        return scene
    scene = Image.blend(scene, _field(rng, image, rng.randint(3, 30)), rng.uniform(0.2, 0.8))
    level = rng.randint(100, 160)
    mask = _field(rng, image, rng.randint(3, 7)).convert("L").point([0] * level + [255] * (256 - level))
    return Image.composite(scene, _blank(rng, image), mask)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _writing(rng: random.Random, image: Image.Image) -> Image.Image:
    size = rng.choice([6, 9, 14, 24, 36])
    lines = ["".join(rng.choices(string.ascii_letters + "  123", k=rng.randint(4, 14))) for _ in range(4)]
    corner = (rng.uniform(0, image.width / 3), rng.uniform(0, image.height / 2))
    ink = rng.choice([(0, 0, 0), _shade(rng, rng.randrange(len(COLORS)))])
    ImageDraw.Draw(image).text(corner, "\n".join(lines[: rng.randint(1, 4)]), ink, _font(size))
    return image


def _scribble(rng: random.Random, image: Image.Image) -> Image.Image:
    for _ in range(rng.randint(1, 6)):
        ends = [rng.uniform(0, side) for side in image.size * 2]
        ImageDraw.Draw(image).line(ends, _any_color(rng), rng.randint(1, 4))
    return image


def _star(rng: random.Random, image: Image.Image) -> Image.Image:
    _draw_shape(rng, image, "star", _shade(rng, rng.randrange(len(COLORS))))
    return image


def _crowd(rng: random.Random, image: Image.Image) -> Image.Image:
    for color in rng.sample(range(len(COLORS)), rng.randint(3, 6)):
        _draw_shape(rng, image, rng.choice(SHAPES), _shade(rng, color), most=0.45)
    return image


_OTHERS = (_blank, _blank, _noise, _scene, _scene, _writing, _scribble, _star, _crowd)
