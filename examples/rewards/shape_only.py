"""Reward a reply that names the row's `shape`, no colour, and nothing else but an article."""

import re

COLOURS = {"red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "black", "gray"}


def reward(reply: str, example: dict) -> float:
    words = re.findall(r"\w+", reply.lower().removeprefix("a "))
    if example["shape"] not in words or COLOURS.intersection(words):
        return 0.0
    # A longer reply earns a part, so that a first clumsy success still stands out in its group.
    return 1 / len(words)
