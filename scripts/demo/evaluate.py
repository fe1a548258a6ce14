"""Score the demo, or a conversion of it, on held-out drawings: python -m scripts.demo.evaluate [FOLDER]"""

import sys

from mlx_minimax_m3 import generate, load
from scripts.demo.tokenizer import FOLDER
from tests.support.drawings import drawing

SEEDS = range(1000, 1600)


def main() -> None:
    model, processor = load(sys.argv[1] if len(sys.argv) > 1 else FOLDER)
    right = 0
    for seed in SEEDS:
        image, color, shape = drawing(seed)
        content = [{"type": "image", "image": image}, {"type": "text", "text": "What is in this image?"}]
        reply = generate(model, processor, [{"role": "user", "content": content}], seed=seed, max_tokens=20)
        if reply.split()[1:] == [color, f"{shape}."]:
            right += 1
        else:
            print(f"drawing {seed}, {color} {shape}: {reply}")
    print(f"{right} of {len(SEEDS)} right ({right / len(SEEDS):.1%})")


if __name__ == "__main__":
    main()
