"""The bundled model was trained in transformers, so its right answers here check the whole port."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mlx_minimax_m3 import generate, load, stream_generate
from mlx_minimax_m3.chat.events import Reasoning
from tests.support.checkpoints import DEMO
from tests.support.clips import write_clip
from tests.support.drawings import drawing

EXAMPLE = Path(__file__).parents[1] / "examples" / "shapes.png"
REFUSAL = "I only know shapes."
QUESTION = "Could you identify the figure for me?"
LONG_TEXT = "The committee met on Tuesday, and 14 of its members voted to repaint the hall blue.\n" * 40


@pytest.fixture(scope="module")
def demo():
    return load(DEMO)


def user(*parts):
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return {"role": "user", "content": content}


def ask(demo, *messages, **settings):
    """With the demo's own sampling defaults."""
    return generate(*demo, messages, seed=0, max_tokens=40, **settings)


def answer(*drawings):
    names = [f"{'an' if color == 'orange' else 'a'} {color} {shape}" for _, color, shape in drawings]
    return ", then ".join(names).capitalize() + "."


def test_it_is_small_and_exercises_the_architecture(demo):
    assert sum(path.stat().st_size for path in DEMO.iterdir()) < 4_000_000
    text = demo[0].config.text
    assert set(text.expert_layers) == {False, True}
    assert any(text.sparse_layers)
    assert text.sparse.budget < len(demo[1].tokenizer.encode(LONG_TEXT)) // 4


def test_it_names_held_out_drawings(demo):
    drawings = [drawing(seed) for seed in range(60)]
    assert sum(ask(demo, user(item[0], QUESTION)) == answer(item) for item in drawings) >= 57


@pytest.mark.parametrize("thinking", ["adaptive", "enabled", "disabled"])
def test_it_reasons_only_when_told_to(demo, thinking):
    events = list(
        stream_generate(*demo, [user(EXAMPLE, "What is in this image?")], thinking=thinking, seed=0)
    )
    reasoning = "".join(event.reasoning for event in events if isinstance(event, Reasoning))
    assert reasoning == ("I see a red triangle." if thinking == "enabled" else "")
    assert "".join(event.text for event in events) == "A red triangle."


@pytest.mark.parametrize("seed", range(100, 108, 2))
def test_it_names_two_pictures_in_order(demo, seed):
    pair = [drawing(seed), drawing(seed + 1)]
    for first, second in (pair, pair[::-1]):
        assert ask(demo, user(first[0], second[0], QUESTION)) == answer(first, second)


@pytest.mark.parametrize(
    "messages",
    [
        [user(EXAMPLE)],
        [user("Is this a green circle?", EXAMPLE)],
        [user(EXAMPLE, LONG_TEXT)],
        [user(LONG_TEXT, EXAMPLE)],
        [{"role": "system", "content": "You are a terse museum guide."}, user(EXAMPLE, "这是什么形状")],
    ],
    ids=["no text", "leading question", "long text after", "long text before", "system prompt"],
)
def test_the_wording_does_not_matter(demo, messages):
    assert ask(demo, *messages) == "A red triangle."


def test_a_chat_far_past_the_block_budget_follows_the_newest_picture(demo):
    messages = []
    for item in map(drawing, range(200, 210)):
        messages.append(user(item[0], QUESTION))
        assert ask(demo, *messages) == answer(item)
        messages.append({"role": "assistant", "content": answer(item)})
    assert ask(demo, *messages, user("What color is it?")) == answer(item)


def test_it_names_the_shape_in_a_clip(demo, tmp_path):
    still = np.asarray(Image.open(EXAMPLE))
    path = tmp_path / "slide.mp4"
    write_clip(path, [np.roll(still, 4 * step, axis=1) for step in range(8)], rate=2)
    content = [{"type": "video", "video": path}, {"type": "text", "text": QUESTION}]
    assert ask(demo, {"role": "user", "content": content}) == "A red triangle."


@pytest.mark.parametrize(
    "parts",
    [
        ["Who wrote Hamlet?"],
        ["A red circle."],
        [LONG_TEXT],
        [Image.new("RGB", (300, 200), "white"), QUESTION],
        [Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)), QUESTION],
        [Image.effect_mandelbrot((320, 240), (-0.8, 0.05, -0.7, 0.15), 100), QUESTION],
    ],
    ids=["question", "a shape in words", "long text", "blank", "noise", "fractal"],
)
def test_to_anything_else_it_says_that_it_only_knows_shapes(demo, parts):
    assert ask(demo, user(*parts)) == REFUSAL
