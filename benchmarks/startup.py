"""From starting a command to its end: one token from the bundled demo, and `--help`."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.checkpoints import DEMO

ROUNDS = 5
ONE_TOKEN = ["--model", DEMO, "--max-tokens", "1"]
COMMANDS = {
    "one token": {
        "ours": ["m3", "chat", *ONE_TOKEN, "Hello"],
        "mlx-lm": ["mlx_lm.generate", *ONE_TOKEN, "--prompt", "Hello"],
        "mlx-vlm": ["mlx_vlm.generate", *ONE_TOKEN, "--prompt", "Hello"],
    },
    "--help": {
        "ours": ["m3", "--help"],
        "mlx-lm": ["mlx_lm.generate", "--help"],
        "mlx-vlm": ["mlx_vlm.generate", "--help"],
    },
}


def seconds(program, *arguments):
    command, began = [Path(sys.executable).with_name(program), *arguments], time.perf_counter()
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=offline)
    assert not done.returncode, done.stderr
    return time.perf_counter() - began


def main():
    print("task | seconds: ours, mlx-lm, mlx-vlm, gain")
    for task, commands in COMMANDS.items():
        rounds = [[seconds(*command) for command in commands.values()] for _ in range(ROUNDS)]
        times = list(map(min, zip(*rounds, strict=True)))
        print(
            task,
            ", ".join(f"{best:.2f}" for best in times) + f", {min(times[1:]) / times[0]:.1f}x",
            sep=" | ",
        )


if __name__ == "__main__":
    main()
