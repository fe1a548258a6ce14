"""Vision models other than MiniMax-M3, run by mlx-vlm behind our `Backend`, one request at a time."""

import hashlib
import importlib.util
import io
import logging
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx

from mlx_minimax_m3.chat.events import Event, Finish, Progress, Reasoning, Usage
from mlx_minimax_m3.chat.images import open_image
from mlx_minimax_m3.chat.messages import normalise, scrub
from mlx_minimax_m3.chat.parser import ReplyParser
from mlx_minimax_m3.chat.prompt import Chat, Opening, Prompt
from mlx_minimax_m3.chat.vocabulary import any_of, too_long
from mlx_minimax_m3.config import Json, read_json
from mlx_minimax_m3.engine.options import Options
from mlx_minimax_m3.engine.request import Backend, Job, Request, Sampling
from mlx_minimax_m3.errors import CheckpointError, InputError

# mlx-vlm takes all of a conversation's pictures at once, at 3 bytes a pixel. This is 40 phone photos.
MAX_PIXELS = 500_000_000
_DEFAULT_CONTEXT = 8192  # for a config that states none
_LONGEST_TOKEN = 64  # characters: more text than this for each token of context is refused unread
_THINK_TAGS = ("<think>", "</think>")


@dataclass(frozen=True, eq=False)
class _Prompt(Prompt):
    inputs: Json = field(default_factory=dict)
    """What mlx-vlm's processor made, evaluated, since lazy arrays cannot change threads."""
    pictures: bytes = b""
    """A digest of them all."""


def open_other_family(
    folder: Path,
    options: Options,
    *,
    name: str | None = None,
    notify: Callable[[str], None] = lambda text: None,
) -> Backend:
    family = read_json(folder / "config.json").get("model_type")
    if importlib.util.find_spec("mlx_vlm") is None:
        raise CheckpointError(
            f"This is a {family} model, and other families than MiniMax-M3 need an extra: "
            "uv sync --extra vlm, or pip install 'mlx-minimax-m3[vlm]'"
        )
    fields = ("detail", "adapter", "kv_bits", "expert_cache", "prompt_cache", "cache_dir", "parallel")
    given = {f"--{key.replace('_', '-')}": getattr(options, key) is not None for key in fields}
    _refuse(family, given | {"--draft": options.draft not in (None, "off")})
    notify(f"Loading a {family} model with mlx-vlm.")
    model, processor = _load(folder, family)
    if mx.default_device() == mx.cpu:
        _suit_the_cpu(model, processor, notify)
    mx.eval(model.parameters())
    return OtherFamily(name or folder.name, model, processor, options)


class OtherFamily(Backend):
    def __init__(self, name: str, model: Any, processor: Any, options: Options) -> None:
        from mlx_vlm.generate.common import resolve_sampling_defaults

        self.name, self._model, self._processor = name, model, processor
        self._family = model.config.model_type
        self._tokenizer = getattr(processor, "tokenizer", processor)
        text = getattr(model.config, "text_config", model.config)
        self.context = options.context or getattr(text, "max_position_embeddings", None) or _DEFAULT_CONTEXT
        self._vocab_size = getattr(text, "vocab_size", None) or len(self._tokenizer)
        self.sampling = Sampling(*resolve_sampling_defaults(model.config))
        self._prefill = {"prefill_step_size": options.prefill_step} if options.prefill_step else {}
        self._template = str(getattr(processor, "chat_template", None) or self._tokenizer.chat_template)
        self._markers = re.compile(rf"(?={any_of(self._marker_spellings()).pattern}|<\|image_\d)")
        self._preparing = threading.Lock()  # processors keep state between calls
        self._jobs: deque[tuple[Job, Generator[list[Event], None, None]]] = deque()
        self._last: tuple[bytes, Any] | None = None  # the last reply's pictures and cache

    def prepare(self, chat: Chat | str | Sequence[int]) -> Prompt:
        if not isinstance(chat, Chat | str):
            raise InputError(f"A prompt of token ids works with MiniMax-M3 only, not with {self._family}.")
        with self._preparing:
            try:
                text, pictures = (scrub(chat), []) if isinstance(chat, str) else self._render(chat)
                if len(text) > _LONGEST_TOKEN * self.context:
                    raise too_long(len(text) // _LONGEST_TOKEN, self.context)
                inputs = self._encode(text, pictures)
            except InputError:
                raise
            except Exception as error:  # each family's template and processor raises errors of its own
                raise InputError(f"{self.name} cannot take this prompt: {_first_line(error)}") from error
        tokens = inputs["input_ids"].flatten().tolist()
        if not tokens:
            raise InputError("The prompt is empty.")
        if len(tokens) >= self.context:
            raise too_long(len(tokens) + 1, self.context)
        digest = hashlib.sha256()
        for picture in pictures:
            digest.update(repr(picture.size).encode() + picture.tobytes())
        opening: Opening = "enabled" if text.rstrip().endswith(_THINK_TAGS[0]) else "adaptive"
        return _Prompt(
            tokens,
            opening=opening if isinstance(chat, Chat) else "raw",
            inputs=inputs,
            pictures=digest.digest(),
        )

    def token_bytes(self, token: int) -> bytes:
        return str(self._tokenizer.decode([token])).encode()

    def add(self, job: Job) -> None:
        self._jobs.append((job, self._steps(job.request)))

    def step(self) -> bool:
        if not self._jobs:
            return False
        job, steps = self._jobs[0]
        events: Sequence[Event | Exception]
        try:
            events = [] if job.cancelled else next(steps)
        except Exception as error:
            events = [error]
        if job.cancelled or any(isinstance(event, Finish | Exception) for event in events):
            self._jobs.popleft()
            steps.close()
        for event in events:
            if not job.cancelled:
                job.emit(event)
        return bool(self._jobs)

    def close(self) -> None:
        while self._jobs:
            self._jobs.popleft()[1].close()

    def _marker_spellings(self) -> set[str]:
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        slots = {getattr(self._model.config, name, None) for name in ("image_token_index", "image_token_id")}
        spellings = {token.content for id_, token in added.items() if token.special or id_ in slots}
        spellings |= {str(getattr(self._processor, "image_token", "")), "<image>"}
        return {spelling for spelling in spellings if len(spelling) > 1}

    def _as_text(self, text: str) -> str:
        """Processors look for markers in the rendered string. A zero-width space in one makes it text."""
        cuts = [match.start() + 1 for match in self._markers.finditer(text)]
        return "\u200b".join(text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))

    def _render(self, chat: Chat) -> tuple[str, list[Any]]:
        from mlx_vlm.prompt_utils import apply_chat_template

        conversation = normalise(chat)
        attachments = conversation.attachments
        switch = "enable_thinking" in self._template and chat.thinking != "adaptive"
        natural = "enabled" if _THINK_TAGS[0] in self._template else "disabled"
        unsupported = {
            "tools": bool(chat.tools) or any(message.get("tool_calls") for message in conversation.messages),
            "video": any(attachment.is_video for attachment in attachments),
            "detail": any(attachment.detail for attachment in attachments),
            "max_long_side_pixel": any(attachment.long_side for attachment in attachments),
            "effort": chat.effort is not None,
            f"thinking {chat.thinking}": not switch and chat.thinking not in ("adaptive", natural),
        }
        _refuse(self._family, unsupported)
        messages = [self._message(message) for message in conversation.messages]
        pictures, pixels = [], 0
        for attachment in attachments:
            pictures.append(picture := open_image(attachment.source))
            if (pixels := pixels + picture.width * picture.height) > MAX_PIXELS:
                raise InputError(
                    f"With {self._family}, a chat's pictures may total {MAX_PIXELS // 10**6} megapixels."
                )
        thinking = {"enable_thinking": chat.thinking == "enabled"} if switch else {}
        text = apply_chat_template(
            self._processor, self._model.config, messages, num_images=len(pictures), **thinking
        )
        return str(text), pictures

    def _message(self, message: Json) -> Json:
        role = {"root": "system", "developer": "system"}.get(message["role"], message["role"])
        parts: list[Json] = []
        for kind, run in groupby(message["content"], key=lambda part: part["type"]):
            if kind == "text":  # joined first, or a marker could be spelled across two parts
                parts.append({"type": kind, "text": self._as_text("".join(part["text"] for part in run))})
            elif role == "user":
                parts += [{"type": kind} for _ in run]
            else:
                raise InputError(f"With {self._family}, only a user's message can hold a picture.")
        if all(part["type"] == "text" for part in parts):
            return {"role": role, "content": parts[0]["text"] if parts else ""}
        return {"role": role, "content": parts}

    def _encode(self, text: str, pictures: list[Any]) -> Json:
        from mlx_vlm.utils import prepare_inputs, should_add_special_tokens

        inputs: Json = prepare_inputs(
            self._processor,
            images=pictures or None,
            prompts=text,
            image_token_index=getattr(self._model.config, "image_token_index", None),
            add_special_tokens=should_add_special_tokens(self._family, self._processor),
        )
        if self._family == "deepseek_vl_v2" and "images_spatial_crop" in inputs:
            # mlx-vlm 0.8.6 reads this [1, pictures, 2] array up to a row of zeros that it does not supply.
            # Past the end it finds whatever is in memory, and the reply changes from run to run.
            inputs["images_spatial_crop"] = mx.pad(inputs["images_spatial_crop"], [(0, 0), (0, 1), (0, 0)])
        mx.eval(inputs)
        inputs["mask"] = inputs.pop("attention_mask", None)
        return inputs

    def _steps(self, request: Request) -> Generator[list[Event], None, None]:
        """The events of each forward pass."""
        from mlx_vlm.generate import PromptCacheState, stream_generate

        prompt, sampling = request.prompt, vars(request.sampling).copy()
        assert isinstance(prompt, _Prompt)
        unsupported = {
            "logprobs": request.logprobs is not None,
            "tool_choice": request.tool_choice not in ("auto", "none"),
            "response_format": request.json_schema is not None,
        }
        _refuse(self._family, unsupported)
        if not all(0 <= token < self._vocab_size for token in request.sampling.logit_bias):
            raise InputError(f"The logit_bias has a token id outside 0 to {self._vocab_size - 1}.")
        yield [Progress(0, len(prompt.tokens))]

        # mlx-vlm matches a cache by its tokens alone, and those are the same for any picture of one size.
        # It also writes to the cache as it goes, so only a reply that ends by itself hands it on.
        last, self._last = self._last, None
        state = last[1] if last and last[0] == prompt.pictures else PromptCacheState()
        seed = sampling.pop("seed")
        mx.random.seed(secrets.randbits(64) if seed is None else seed % 2**64)
        results = stream_generate(
            self._model,
            self._processor,
            "",
            max_tokens=min(request.max_tokens or self.context, self.context - len(prompt.tokens)),
            prompt_cache_state=state,
            **prompt.inputs,
            **sampling,
            **self._prefill,
        )
        parser = ReplyParser(prompt.opening, stop=request.stop, think_tags=_THINK_TAGS)
        usage, started = Usage(len(prompt.tokens)), time.perf_counter()
        with closing(results):
            for result in results:
                usage.prompt_seconds = usage.prompt_seconds or time.perf_counter() - started
                usage.cached_tokens, usage.completion_tokens = result.cached_tokens, result.generation_tokens
                # After `Assistant:` a model writes the space that the template would add on replay.
                opens = result.generation_tokens == 1 and prompt.opening != "raw"
                events = parser.feed(result.text.removeprefix(" ") if opens else result.text)
                if any(isinstance(event, Reasoning) for event in events):
                    usage.reasoning_tokens = result.generation_tokens
                yield events
                if parser.stop_string is not None:
                    break
            else:
                self._last = prompt.pictures, state
        usage.completion_seconds = time.perf_counter() - started - usage.prompt_seconds
        usage.peak_memory = mx.get_peak_memory()
        events = parser.finish()
        cut_short = result.finish_reason == "length" and parser.stop_string is None
        yield [*events, Finish("length" if cut_short else "stop", usage, parser.stop_string)]


def _load(folder: Path, family: object) -> tuple[Any, Any]:
    from mlx_vlm import load

    # Some of mlx-vlm's processors tell transformers to trust a checkpoint's Python files, whatever they are
    # told themselves. This is the function that would run one.
    no_code = mock.patch(
        "transformers.dynamic_module_utils.get_class_in_module",
        side_effect=ValueError("it needs Python code from the checkpoint, which m3 never runs"),
    )
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)  # mlx-vlm logs what it then raises, and some processors print
    try:
        with no_code, redirect_stdout(io.StringIO()):
            model, processor = load(str(folder), lazy=True, trust_remote_code=False)
    except Exception as error:
        raise CheckpointError(
            f"mlx-vlm cannot load the {family} model in {folder}: {_first_line(error)}"
        ) from error
    finally:
        logging.disable(before)
    if not hasattr(model, "language_model") or not hasattr(processor, "detokenizer"):
        raise CheckpointError(f"The {family} model in {folder} does not write text.")
    return model, processor


def _suit_the_cpu(model: Any, processor: Any, notify: Callable[[str], None]) -> None:
    """MLX's CPU back end multiplies fast in FP32 only, and needs a C++ compiler for `mx.compile`."""
    mx.disable_compile()
    model.set_dtype(mx.float32)
    pictures = getattr(processor, "image_processor", None)
    if pictures is not None and getattr(pictures, "do_image_splitting", False):
        pictures.do_image_splitting = False
        notify("On a CPU each picture is seen whole, without its tiles, so small print may be lost.")


def _refuse(family: object, asked: dict[str, bool]) -> None:
    if names := [name for name, given in asked.items() if given]:
        raise InputError(f"A {family} model cannot honour {', '.join(names)} here; MiniMax-M3 can.")


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
