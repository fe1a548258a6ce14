"""Rank 0 schedules and samples. The others repeat each call to its runner, on their own shares."""

import atexit
import copy
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import mlx.core as mx

from mlx_minimax_m3.engine.ranks import Ranks
from mlx_minimax_m3.engine.runner import Part, Runner, scored_rows
from mlx_minimax_m3.errors import M3Error

# MLX waits for a message by spinning a core. So while rank 0 has nothing to do, it tells the others to sleep
# this long, again and again. A request after a pause starts up to this much later.
_NAP_SECONDS = 0.1


class TensorPasses:
    """Forward passes in which every rank runs every layer."""

    def __init__(self, ranks: Ranks, runner: Runner) -> None:
        self._ranks, self._runner = ranks, runner
        self._ahead: tuple[Sequence[Part], Runner, mx.array | None] | None = None

    def lead(self, embeddings: mx.array, parts: Sequence[Part]) -> mx.array | None:
        return self._runner.forward(self._from_leader(embeddings), parts)

    def follow(self, parts: Sequence[Part]) -> None:
        """The next command arrives only after this pass has run, so the likeliest is built meanwhile."""
        if self._ahead is None or self._ahead[0] != parts:
            self._ahead = self._build(parts)
        (_, twin, logits), self._ahead = self._ahead, None
        self._runner.caches |= twin.caches
        self._runner.launch(logits, parts)
        if all(part.scored == 1 for part in parts):
            self._ahead = self._build([Part(part.slot, part.start + part.rows, 1, 1) for part in parts])

    def forget(self) -> None:
        self._ahead = None

    def _build(self, parts: Sequence[Part]) -> tuple[Sequence[Part], Runner, mx.array | None]:
        """A pass's graph, on stand-ins for the caches. Until it is launched, it changes nothing."""
        twin = copy.copy(self._runner)
        twin.caches = {part.slot: [copy.copy(layer) for layer in twin.caches[part.slot]] for part in parts}
        for cache in twin.caches.values():
            for layer in cache:
                layer.state = [copy.copy(buffer) for buffer in layer.state]
        nothing = mx.zeros(_shape(twin, sum(part.rows for part in parts)), twin.model.dtype)
        return parts, twin, twin.build(self._from_leader(nothing), parts)

    def _from_leader(self, embeddings: mx.array) -> mx.array:
        return mx.distributed.all_sum(embeddings, group=self._ranks.group)


class PipelinePasses:
    """Forward passes that go round the ring: rank 0 runs the first layers, and the head at the end.

    The host waits for each transfer, since macOS would time out a GPU that waited for another's long prompt.
    Only a pass with logits comes back to rank 0, so a long prompt's chunks keep all stages busy at once.
    """

    def __init__(self, ranks: Ranks, runner: Runner) -> None:
        self._ranks, self._runner = ranks, runner

    def lead(self, embeddings: mx.array, parts: Sequence[Part]) -> mx.array | None:
        self._stage(embeddings, parts)
        if not (scored := sum(part.scored for part in parts)):
            return None
        logits = self._runner.model.logits(self._receive(scored))
        mx.async_eval(logits)
        return logits

    def follow(self, parts: Sequence[Part]) -> None:
        self._stage(self._receive(sum(part.rows for part in parts)), parts)

    def forget(self) -> None:
        """Nothing is built ahead."""

    def _stage(self, x: mx.array, parts: Sequence[Part]) -> None:
        model, caches = self._runner.model, self._runner.caches_for(parts)
        hidden = model.text(x, [part.rows for part in parts], caches, taps=[len(model.layers) - 1])
        out: mx.array | None = hidden.taps[0]
        if not self._ranks.next:
            out = hidden.states[mx.array(scored)] if (scored := scored_rows(parts)) else None
        self._runner.launch(out, parts)
        if out is not None:
            mx.eval(out)
            mx.eval(mx.distributed.send(out, self._ranks.next, group=self._ranks.group))

    def _receive(self, rows: int) -> mx.array:
        shape, dtype = _shape(self._runner, rows), self._runner.model.dtype
        x = mx.distributed.recv(shape, dtype, self._ranks.previous, group=self._ranks.group)
        mx.eval(x)
        return x


Passes = TensorPasses | PipelinePasses


class Leader(Runner):
    """Rank 0's runner. Whatever it does to `runner`, it first tells the others to do."""

    def __init__(self, ranks: Ranks, runner: Runner, passes: Passes) -> None:
        super().__init__(runner.model, runner.kv_bits)
        self.caches = runner.caches
        self._ranks, self._runner, self._passes = ranks, runner, passes
        self._turn, self._commands, self._closed = threading.Lock(), 0, threading.Event()
        self._keeper = threading.Thread(
            target=self._call_naps, args=[mx.default_stream(mx.Device(mx.cpu))], name="naps", daemon=True
        )
        self._keeper.start()
        atexit.register(self.close)

    def reserve(self, slot: int, length: int, capacity: int) -> None:
        self._mirror("reserve", slot, length, capacity)

    def fork(self, source: int, slot: int, length: int, capacity: int) -> None:
        self._mirror("fork", source, slot, length, capacity)

    def drop(self, slot: int) -> None:
        self._mirror("drop", slot)

    def guess(self, slot: int, anchor: int, position: int, count: int) -> Any:
        """For a `DSparkRunner`. Every rank runs the drafter, since each has a part of the head."""
        return self._mirror("guess", slot, anchor, position, count)

    @property
    def drafter(self) -> Any:
        return vars(self._runner)["drafter"]

    def forward(self, embeddings: mx.array, parts: Sequence[Part]) -> mx.array | None:
        with self._command("forward", *parts):
            return self._passes.lead(embeddings, parts)

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._keeper.join()
            with self._ranks.in_step():
                self._ranks.tell(["close"])
                self._ranks.leave()

    def _mirror(self, name: str, *numbers: int) -> Any:
        with self._command(name, *map(int, numbers)):
            return getattr(self._runner, name)(*numbers)

    @contextmanager
    def _command(self, *words: Any) -> Iterator[None]:
        if self._closed.is_set():
            raise M3Error("The model is closed, and the other ranks have ended.")
        with self._turn, self._ranks.in_step():
            self._ranks.tell(words)
            yield
            self._commands += 1

    def _call_naps(self, traffic: mx.Stream) -> None:
        """This thread speaks only when the model's own `traffic` has ended and none has followed."""
        with self._ranks.in_step():
            while True:
                commands = self._commands
                mx.synchronize(traffic)
                if self._closed.wait(_NAP_SECONDS):
                    break
                with self._turn:
                    if commands == self._commands:
                        self._ranks.tell(["nap"])
                        self._ranks.barrier()
        mx.clear_streams()


def follow(ranks: Ranks, runner: Runner, passes: Passes) -> NoReturn:
    """Obey rank 0 until it closes, and then end the process."""
    if threading.current_thread() is threading.main_thread():
        # Ctrl-C ends the launcher, and Python's own handler would not run until rank 0 next spoke.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    with ranks.in_step():
        for name, *arguments in iter(ranks.listen, ["close"]):
            if name == "forward":
                passes.follow([Part(*part) for part in arguments])
            elif name == "nap":
                mx.clear_cache()
                ranks.barrier()
                time.sleep(_NAP_SECONDS)
            else:
                passes.forget()
                getattr(runner, name)(*arguments)
        ranks.leave()
    raise SystemExit(0)


def _shape(runner: Runner, rows: int) -> tuple[int, int]:
    return rows, runner.model.config.text.hidden_size
