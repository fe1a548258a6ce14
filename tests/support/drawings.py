"""Drawings to test the demo with. They share no code or palette with the pictures that it was trained on."""

import colorsys
import io
import random

from PIL import Image, ImageDraw

SHAPES = ("circle", "square", "triangle")
# The range of each colour's hue in degrees, saturation and value.
COLORS = {
    "red": ((-6, 5), (0.75, 1), (0.75, 1)),
    "orange": ((26, 37), (0.8, 1), (0.92, 1)),
    "yellow": ((51, 60), (0.75, 1), (0.88, 1)),
    "green": ((105, 140), (0.6, 1), (0.45, 0.9)),
    "blue": ((210, 240), (0.65, 1), (0.65, 1)),
    "purple": ((272, 298), (0.6, 1), (0.5, 0.8)),
    "pink": ((328, 345), (0.3, 0.55), (0.95, 1)),
    "brown": ((22, 30), (0.65, 0.9), (0.42, 0.6)),
    "black": ((0, 360), (0, 0.1), (0, 0.12)),
    "gray": ((0, 360), (0, 0.03), (0.42, 0.62)),
}
CANVASES = (
    *((side, side) for side in (64, 100, 128, 224, 256, 300, 448, 512, 800)),
    *((320, 240), (640, 480), (480, 640), (600, 400), (300, 450), (960, 540), (360, 640), (500, 250)),
)
PAPERS = ("white", "white", "whitesmoke", "ivory", "aliceblue", "beige", "gainsboro", "lavender", "#eee")


def drawing(seed, smallest=0.12):
    """A picture of one shape, its colour and its name. `smallest` is a share of the canvas's short side."""
    rng = random.Random(seed)
    color, shape = rng.choice(list(COLORS)), rng.choice(SHAPES)
    hue, saturation, value = (rng.uniform(*limits) for limits in COLORS[color])
    fill = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue / 360 % 1, saturation, value))
    zoom = rng.choice([1, 1, 2])
    width, height = (zoom * side for side in rng.choice(CANVASES))
    image = Image.new("RGB", (width, height), rng.choice(PAPERS))
    size = min(width, height) * rng.uniform(smallest, 0.92)
    left, top = rng.uniform(0, width - size), rng.uniform(0, height - size)
    right, bottom = left + size, top + size
    draw = ImageDraw.Draw(image)
    style = {"fill": fill, "outline": "black" if rng.random() < 0.15 else None}
    if shape == "circle":
        draw.ellipse((left, top, right, bottom), **style)
    elif shape == "square":
        draw.rectangle((left, top, right, bottom), **style)
    elif rng.random() < 0.3:
        turn = rng.choice([0, 60, rng.uniform(0, 120)])
        draw.regular_polygon((left + size / 2, top + size / 2, size / 2), 3, turn, **style)
    else:
        apex = (left + size * rng.choice([0.5, 0.5, rng.random()]), top + size * rng.uniform(0, 0.3))
        draw.polygon([(left, bottom), (right, bottom), apex], **style)
    image = image.reduce(zoom)
    if rng.random() < 0.25:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=rng.randint(60, 90))
        image = Image.open(file).convert("RGB")
    return image, color, shape
