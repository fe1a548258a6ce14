"""Counters for Prometheus. Only the event loop uses them."""

from collections import Counter
from collections.abc import Mapping

from mlx_minimax_m3.chat.events import Usage

CONTENT_TYPE = "text/plain; version=0.0.4"
_SUMMED = (
    "prompt_tokens",
    "cached_tokens",
    "completion_tokens",
    "reasoning_tokens",
    "prompt_seconds",
    "completion_seconds",
)


def add_usage(total: Usage, usage: Usage, *, prompt: bool = True) -> None:
    """Without `prompt`, only the reply counts: several choices share one prompt."""
    for name in _SUMMED:
        if prompt or not name.startswith(("prompt", "cached")):
            setattr(total, name, getattr(total, name) + getattr(usage, name))


class Metrics:
    def __init__(self) -> None:
        self._requests: Counter[tuple[str, int]] = Counter()
        self._usage = Usage()

    def record(self, path: str, status: int, usage: Usage) -> None:
        self._requests[path, status] += 1
        add_usage(self._usage, usage)

    def render(self, gauges: Mapping[str, float]) -> str:
        lines = ["# TYPE m3_requests_total counter"]
        for (path, status), count in sorted(self._requests.items()):
            lines.append(f'm3_requests_total{{path="{path}",status="{status}"}} {count}')
        for name in _SUMMED:
            lines += [f"# TYPE m3_{name}_total counter", f"m3_{name}_total {getattr(self._usage, name)}"]
        for name, value in gauges.items():
            lines += [f"# TYPE m3_{name} gauge", f"m3_{name} {value}"]
        return "\n".join(lines) + "\n"
