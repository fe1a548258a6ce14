"""Request bodies with one thing wrong: each is answered or refused, and none is the server's failure."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.damage import damaged, fuzz

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "F", "parameters": SCHEMA}
CALL = {"name": "f", "arguments": '{"a": 1}'}
COMMON = {"model": "scripted", "stream": False, "temperature": 1, "top_p": 1, "top_k": 5}
BODIES = {
    "/v1/completions": {"prompt": [5, 6], "max_tokens": 4, "n": 1, "stop": ["x"], "logprobs": 1, "seed": 1},
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "logit_bias": {"5": 1},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"thinking_mode": "enabled"},
        "stream_options": {"include_usage": True},
        "max_tokens": 4,
    },
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": "auto",
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 4,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "stop_sequences": ["x"],
        "max_tokens": 4,
    },
}


@pytest.mark.parametrize("path", BODIES)
def test_the_whole_body_is_answered(http, path):
    assert http.post(path, json=COMMON | BODIES[path]).status_code == 200


@pytest.mark.parametrize("path", BODIES)
@fuzz(100)
@given(data=st.data())
def test_a_damaged_body_is_answered_or_refused(http, path, data):
    body = json.dumps(data.draw(damaged(COMMON | BODIES[path])))
    reply = http.post(path, content=body, headers={"content-type": "application/json"})
    assert reply.status_code in (200, 400, 404), reply.text
    assert reply.status_code == 200 or reply.text.count('"message"') == 1
