"""The commands as several processes, with and without `mlx.launch`."""

import json
import os
import re
import signal
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from mlx_minimax_m3 import generate, load
from tests.support.checkpoints import write_checkpoint
from tests.support.ranks import M3, PATIENCE, launched, started

GREEDY = ["--temperature", "0", "--max-tokens", "5"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("launch"))


@pytest.fixture(scope="module")
def expected(folder):
    answer = generate(*load(folder), "hello", temperature=0, max_tokens=5).strip()
    assert answer
    return answer


def read_until(stream, pattern):
    seen = ""
    while not (match := re.search(pattern, seen)):
        line = stream.readline()
        assert line, seen
        seen += line
    return match


def post(url, **body):
    body = {"messages": [{"role": "user", "content": "hello"}], "temperature": 0} | body
    request = Request(
        f"{url}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    return build_opener(ProxyHandler({})).open(request, timeout=PATIENCE)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_prompt_is_answered_once_though_standard_input_stays_open(folder, expected, ranks):
    with launched(ranks, [*M3, "chat", "--model", folder, *GREEDY, "hello"]) as launcher:
        launcher.wait(PATIENCE)
        assert launcher.stdout.read().strip() == expected
        assert not re.search("Error|WARN|ring", launcher.stderr.read())


def test_ctrl_c_ends_a_conversation_on_every_rank(folder, expected):
    with launched(2, [*M3, "chat", "--model", folder, *GREEDY, "--parallel", "pipeline"]) as launcher:
        print("hello", file=launcher.stdin, flush=True)
        read_until(launcher.stdout, re.escape(expected))
        os.killpg(launcher.pid, signal.SIGINT)
        launcher.wait(PATIENCE)  # which waits for the ranks
        with pytest.raises(ProcessLookupError):
            os.killpg(launcher.pid, 0)


def test_a_server_answers_and_dismisses_its_follower(folder, expected):
    with started([[*M3, "serve", "--model", folder, "--port", "0"]] * 2) as (leader, follower):
        with post(read_until(leader.stderr, r"http://\S+")[0], max_tokens=5) as response:
            assert json.load(response)["choices"][0]["message"]["content"].strip() == expected
        leader.terminate()
        assert follower.communicate(timeout=PATIENCE) == ("", "")
        assert (leader.wait(PATIENCE), follower.returncode) == (0, 0)


@pytest.mark.parametrize(("count", "victim", "writing"), [(2, 0, False), (2, 1, True), (3, 2, True)])
def test_a_dead_rank_ends_the_rest_with_a_message(folder, count, victim, writing):
    with started([[*M3, "serve", "--model", folder, "--port", "0"]] * count) as ranks:
        url = read_until(ranks[0].stderr, r"http://\S+")[0]
        if writing:
            response = post(url, stream=True, max_tokens=2000, logit_bias={"65": 100})
            assert all(response.readline() for _ in range(6))
        ranks.pop(victim).kill()
        for process in ranks:
            errors = process.communicate(timeout=PATIENCE)[1]
            assert process.returncode == 1
            assert re.search(r"Error: Rank \d lost its connection to another rank", errors)
        if writing:
            response.close()


def test_a_rank_that_cannot_start_is_named(folder):
    with started(
        [[*M3, "chat", "--model", model, "hello"] for model in (folder, folder / "absent")]
    ) as ranks:
        errors = [process.communicate(timeout=PATIENCE)[1] for process in ranks]
        assert [process.returncode for process in ranks] == [1, 1]
    assert "Error: Rank 1: " in errors[1] and "absent" in errors[1]
    assert "Rank 0 lost its connection" in errors[0] and "Traceback" not in errors[0]
