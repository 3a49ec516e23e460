"""The API of a real server process, through the official client."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from helpers import sends_signals
from servers import answer, sent, serving

import lmkiln

HELLO = [{"role": "user", "content": "Hello?"}]
ENDLESS = {"prompt": "a", "max_tokens": 16384, "ignore_eos": True}


def client_for(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.address}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(server):
    return client_for(server)


@pytest.fixture(scope="module")
def model(babbler):
    return lmkiln.load(babbler)


def test_completions_are_the_python_apis_whole_and_streamed(client, model):
    assert [each.id for each in client.models.list()] == [client.models.retrieve("babbler").id] == ["babbler"]
    prompts, options = (["The fox", "The dog"], {"max_tokens": 30, "temperature": 1.2, "top_p": 0.9, "stop": ["e"]})
    expected = [model.generate(prompt, seed=seed, **options) for prompt in prompts for seed in (7, 8)]
    whole = client.completions.create(model="any", prompt=prompts, n=2, seed=7, **options)
    assert [(each.text, each.finish_reason) for each in whole.choices] == [
        (each.text, each.finish_reason) for each in expected
    ]
    assert whole.usage.completion_tokens == sum(len(each.tokens) for each in expected)
    assert whole.usage.prompt_tokens == sum(len(model.tokenizer.encode(prompt)) for prompt in prompts)
    *chunks, last = client.completions.create(
        model="any", prompt=prompts, n=2, seed=7, stream=True, stream_options={"include_usage": True}, **options
    )
    for index, reply in enumerate(expected):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert ("".join(part.text for part in parts), parts[-1].finish_reason) == (reply.text, reply.finish_reason)
    assert (last.choices, last.usage) == ([], whole.usage)


def test_echo_and_logprobs_score_the_prompt_too(client, model):
    tokens = model.tokenizer.encode("The fox sees")
    (choice,) = client.completions.create(model="any", prompt=tokens, max_tokens=0, echo=True, logprobs=2).choices
    expected = torch.tensor(model.logits(tokens)).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    assert (
        choice.text == "".join(choice.logprobs.tokens) == "The fox sees" and choice.logprobs.token_logprobs[0] is None
    )
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)
    assert all(
        choice.text[at:].startswith(token)
        for at, token in zip(choice.logprobs.text_offset, choice.logprobs.tokens, strict=True)
    )


def test_chat_takes_parts_both_token_limits_and_logprobs(client, model):
    expected = model.chat([{"role": "system", "content": "Be kind."}, *HELLO], max_tokens=12, seed=1, logprobs=2)
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo?"}]
    ask = {
        "model": "any",
        "messages": [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts}],
        "seed": 1,
    }
    (choice,) = client.chat.completions.create(
        **ask, max_tokens=12, logprobs=True, top_logprobs=2, presence_penalty=0, user="me"
    ).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert [(each.logprob, len(each.top_logprobs)) for each in choice.logprobs.content] == [
        (each.logprob, 2) for each in expected.scores
    ]
    with client.chat.completions.stream(**ask, max_completion_tokens=12) as stream:
        assert stream.until_done().current_completion_snapshot.choices[0].message.content == expected.text


def test_embeddings_are_the_same_as_base64_and_as_floats(client, model):
    texts = ["The fox", "Việt"]
    for options in ({}, {"encoding_format": "float"}):
        vectors = [each.embedding for each in client.embeddings.create(model="any", input=texts, **options).data]
        np.testing.assert_array_equal(np.float32(vectors), model.embed(texts, normalize=True))
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-6)


def test_attention_and_health(server, model):
    assert answer(server, "/v1/attention", {"text": "The fox"})[1]["tokens"] == model.inspect("The fox").tokens
    assert answer(server, "/health") == (200, {"status": "ok"})


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("completions", {"prompt": "a", "frequency_penalty": 2.5}, 400, "frequency_penalty"),
        ("completions", {"prompt": "a", "temprature": 1}, 400, "Did you mean temperature"),
        ("completions", {"prompt": "a", "guided_grammar": "a+"}, 400, "guided_grammar"),
        ("completions", {"prompt": "a", "min_tokens": 5}, 400, "min_tokens"),
        ("completions", {"prompt": "a", "logit_bias": {"300": 1}}, 400, "vocabulary"),
        ("completions", {"prompt": "a", "max_tokens": 10**6, "logprobs": 20}, 400, "log probabilities"),
        ("match", {"query": "a", "made_up": 1}, 400, "made_up"),
        ("completions", {"prompt": "a", "n": 17}, 400, "n"),
        ("completions", {"prompt": ["a"] * 65}, 400, "at most 64"),
        ("completions", {"prompt": "a", "max_tokens": 10**9}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "temperature": -1}, 400, "temperature"),
        ("completions", {"prompt": [10**30]}, 400, "vocabulary"),
        ("completions", {"prompt": "9" * 257}, 400, "context of 256"),
        ("completions", {"prompt": "9" * 10**6}, 400, "context of 256"),
        ("completions", b'{"prompt": "\\ud800"}', 400, "JSON"),
        ("completions", b"[" * 100_000, 400, "JSON"),
        ("completions", b" " * (5 << 20), 413, "4 MiB"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "tool"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "2048"),
        ("embeddings", {"input": "a", "dimensions": 3}, 400, "dimensions"),
        ("attention", {"text": "9" * 600}, 400, "600 tokens, and looking inside this model takes at most 256"),
        ("nothing", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_unsupported_or_past_a_limit_is_refused_by_name(server, path, body, status, named):
    actual, reply = answer(server, f"/v1/{path}", body)
    assert actual == status and named in reply["error"]["message"] and reply["error"]["type"] == "invalid_request_error"


def test_foreign_hosts_and_origins_are_refused(server):
    assert answer(server, "/v1/models", Host="localhost:1", Origin="http://localhost:1")[0] == 200
    for headers in (
        {"Host": "site.example"},
        {"Host": "127.0.0.1.site.example"},
        {"Origin": "http://site.example"},
        {"Origin": "null"},
    ):
        assert answer(server, "/v1/models", **headers)[0] == 403


def test_another_address_needs_a_key_and_a_key_is_checked(cli, babbler):
    assert "needs --api-key" in cli("serve", babbler, "--host", "0.0.0.0")[2]
    with serving(babbler, "--api-key", "sesame") as locked:
        with pytest.raises(openai.AuthenticationError):
            client_for(locked, "guess").models.list()
        assert client_for(locked, "sesame").models.list().data
        assert (answer(locked, "/metrics")[0], answer(locked, "/health")[0]) == (401, 200)


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_says_so_and_clients_that_leave_free_their_slots(server, stream):
    written = server.metric("lmkiln_generated_tokens_total")
    waiting = [
        sent(server, "/v1/completions", ENDLESS | {"prompt": ["a"] * 4, "n": 16, "stream": stream}) for _ in range(4)
    ]
    server.wait_for("lmkiln_sequences_", 256)
    assert answer(server, "/v1/completions", {"prompt": "a"})[0] == 429
    for connection in waiting:
        connection.close()
    server.wait_for("lmkiln_sequences_", 0)
    assert server.metric("lmkiln_generated_tokens_total") - written < 64 * 16384


def test_a_client_that_stops_reading_is_let_go(babbler):
    with serving(babbler, prelude="import lmkiln.server.limits as limits; limits.IDLE_SECONDS = 0.3") as server:
        body = ENDLESS | {"n": 16, "stream": True, "logprobs": 20}
        connection = sent(server, "/v1/completions", body)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        server.wait_for("lmkiln_reply_seconds_count", 1)
        server.wait_for("lmkiln_sequences_", 0)
        assert server.metric("lmkiln_generated_tokens_total") < 16 * 16384


def test_clients_at_once_each_get_the_reply_they_would_get_alone(client, model):
    def ask(seed):
        return (
            client.completions.create(model="any", prompt="The fox " * seed, seed=seed, max_tokens=20).choices[0].text
        )

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24))) == [
            model.generate("The fox " * seed, seed=seed, max_tokens=20).text for seed in range(24)
        ]


@sends_signals
def test_one_failure_spares_the_engine_and_sigterm_finishes_what_is_in_flight(babbler):
    fail = "import lmkiln.engine.stopping as s; add = s.StopFilter.add; "
    fail += "s.StopFilter.add = lambda self, piece: 1 / 0 if self._stops else add(self, piece)"
    with serving(babbler, prelude=fail) as server:
        long = sent(server, "/v1/completions", ENDLESS | {"prompt": "a private prompt", "max_tokens": 4000})
        server.wait_for("lmkiln_sequences_running", 1)
        assert answer(server, "/v1/completions", {"prompt": "a", "stop": "x", "seed": 0})[0] == 500
        server.process.send_signal(signal.SIGTERM)
        assert json.loads(long.getresponse().read())["usage"]["completion_tokens"] == 4000
        assert "private" not in "".join(server.process.communicate()) and server.process.returncode == 0
