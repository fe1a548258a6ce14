import json

import openai
import pytest

from tests.support.scripted import tool_block
from tests.support.wire import data_url, frames, picture

COMMAND = {"type": "object", "properties": {"argv": {"type": "array", "items": {"type": "string"}}}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: begin hunk+ end"}
# The kinds of tool and the fields that Codex sends.
CODEX = {
    "instructions": "You are a coding agent.",
    "tools": [
        {"type": "function", "name": "shell", "description": "Run.", "strict": False, "parameters": COMMAND},
        {"type": "custom", "name": "apply_patch", "description": "Edit.", "format": GRAMMAR},
        {
            "type": "namespace",
            "name": "mcp__docs",
            "description": "Docs.",
            "tools": [{"type": "function", "name": "find"}],
        },
        {"type": "web_search"},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "high", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "session",
}
PATCH = '*** Begin Patch\n+  print("a\\n")\n*** End Patch\n'


def message(role, *texts):
    return {
        "type": "message",
        "role": role,
        "content": [{"type": "input_text", "text": text} for text in texts],
    }


@pytest.fixture(params=["whole", "streamed"])
def ask(request, openai_client):
    def ask(**fields):
        fields = {"model": "scripted", "input": "Hi"} | fields
        if request.param == "whole":
            return openai_client.responses.create(**fields)
        with openai_client.responses.stream(**fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert (
            "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
        )
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]
        return response

    return ask


def test_a_codex_turn_replays_to_the_same_tokens(ask, backend):
    item = "]<]minimax[>[<item>ls]<]minimax[>[</item>"
    block = tool_block(("shell", {"argv": item}), ("apply_patch", {"input": PATCH}), ("mcp__docs.find", {}))
    backend.script, backend.cached = f"<mm:think>Look first.</mm:think>On it.{block}", 9
    history = [message("developer", "Sandboxed."), message("user", "Fix it.")]
    response = ask(input=history, **CODEX)
    first = backend.prompt_text
    assert all(text in first for text in ("You are a coding agent.", "Sandboxed.", "begin hunk+ end"))
    assert "web_search" not in first
    reasoning, _, shell, patch, find = response.output
    assert (reasoning.content[0].text, response.output_text, response.status) == (
        "Look first.",
        "On it.",
        "completed",
    )
    assert (shell.name, json.loads(shell.arguments)) == ("shell", {"argv": ["ls"]})
    assert (patch.type, patch.input) == ("custom_tool_call", PATCH)
    assert (find.namespace, find.name, find.arguments) == ("mcp__docs", "find", "{}")
    assert response.usage.input_tokens_details.cached_tokens == 9

    screenshot = [{"type": "input_image", "image_url": data_url(picture()), "detail": "auto"}]
    history += [item.model_dump(mode="json") for item in response.output] + [
        {"type": "function_call_output", "call_id": find.call_id, "output": screenshot},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched."},
        {"type": "function_call_output", "call_id": shell.call_id, "output": "Listed."},
    ]
    ask(input=history, **CODEX)
    assert backend.prompt_text.startswith(first + backend.script)
    assert backend.prompt_text.index("Listed.") < backend.prompt_text.index("Patched.")
    assert len(backend.requests[-1].prompt.media) == 1


def test_the_limit_makes_a_response_incomplete(ask, backend):
    backend.script = "A long answer that goes on and on."
    response = ask(max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.output_tokens == 3


def test_a_call_that_is_cut_short_is_never_done(http, backend):
    backend.script = tool_block(("shell", {"argv": "x " * 200}))
    events = frames(
        http.post(
            "/v1/responses", json={"input": "Hi", "stream": True, "max_output_tokens": 80, **CODEX}
        ).text
    )
    kinds = [event["type"] for event in events]
    assert "response.output_item.added" in kinds and "response.output_item.done" not in kinds
    assert [item["status"] for item in events[-1]["response"]["output"]] == ["incomplete"]


def test_format_choice_and_logprobs(ask, backend):
    backend.script = '{"argv": []}'
    text = {"format": {"type": "json_schema", "name": "command", "schema": COMMAND}}
    response = ask(
        text=text, tools=CODEX["tools"], tool_choice={"type": "custom", "name": "apply_patch"}, top_logprobs=1
    )
    assert (backend.requests[0].json_schema, backend.requests[0].tool_choice) == (
        COMMAND,
        {"name": "apply_patch"},
    )
    assert "".join(entry.token for entry in response.output[0].content[0].logprobs) == backend.script


@pytest.mark.parametrize(
    ("fields", "mention"),
    [
        ({"previous_response_id": "resp_1"}, "whole conversation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "input_file"),
        ({"input": []}, "at least one message"),
    ],
)
def test_refusals(ask, fields, mention):
    with pytest.raises(openai.BadRequestError, match=mention):
        ask(**fields)
