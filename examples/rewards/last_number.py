"""Reward a reply whose last number is the row's `answer`."""

import re


def reward(reply: str, example: dict) -> float:
    numbers = re.findall(r"\d+", reply.replace(",", ""))
    return float(bool(numbers) and numbers[-1] == str(example["answer"]))
