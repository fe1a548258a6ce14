import pytest

from tests.support.wire import frames

# OpenAI's client marks this endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_prompts_are_continued_without_a_template(openai_client, backend):
    backend.script = lambda request: f" {len(request.prompt.tokens)} tokens"
    reply = openai_client.completions.create(model="scripted", prompt=[[5, 6], [7, 8, 9]], n=2)
    assert [choice.text for choice in reply.choices] == [" 2 tokens", " 2 tokens", " 3 tokens", " 3 tokens"]
    assert reply.usage.prompt_tokens == 5
    assert backend.requests[0].max_tokens == 512


def test_echo_streamed_or_not(http, backend):
    backend.script = " upon a time"
    body = {"prompt": "Once", "echo": True}
    assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "Once upon a time"
    chunks = frames(http.post("/v1/completions", json=body | {"stream": True}).text)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "Once upon a time"
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_logprobs_have_offsets(openai_client, backend):
    backend.script = "é and more"
    scores = openai_client.completions.create(model="scripted", prompt="x", logprobs=1).choices[0].logprobs
    assert scores.text_offset[-1] == len(backend.script)
    assert backend.script[scores.text_offset[-2] :] == scores.tokens[-2]
    assert scores.top_logprobs[-2] == {scores.tokens[-2]: -0.25}


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": []},
        {"prompt": ["a", 1]},
        {"prompt": [10**9]},
        {"prompt": ["a"] * 129},
        {"suffix": "z"},
        {"echo": True, "logprobs": 1},
    ],
)
def test_refusals(http, fields):
    assert http.post("/v1/completions", json={"prompt": "x"} | fields).status_code == 400
