"""What a reply is made of, in the order it is written."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


class Event:
    text: str = ""
    """The piece of the answer that this event adds. Only `Text` has one."""


@dataclass
class Progress(Event):
    """`done` of the prompt's `total` tokens are computed. The first comes when the request starts to run."""

    done: int
    total: int


@dataclass
class Token(Event):
    """A sampled token, the stop token included. Sent before its text if log-probabilities are asked for."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass
class Reasoning(Event):
    reasoning: str


@dataclass
class Text(Event):
    text: str


@dataclass
class ToolCall(Event):
    """A piece of call number `index`. The pieces' `arguments`, joined, are a JSON object."""

    index: int
    name: str
    arguments: str
    done: bool = False
    """True on the last piece. A call that the token limit cuts short never gets one."""


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    prompt_seconds: float = 0.0
    completion_seconds: float = 0.0
    peak_memory: int = 0


@dataclass
class Finish(Event):
    """The last event of every reply that does not fail."""

    reason: FinishReason
    usage: Usage
    stop_string: str | None = None
