"""Real clients with their default settings, and what clients send besides."""

import json
import math
import signal
import socket
import time
import urllib.request

import numpy as np
import openai
import psutil
import pytest
from helpers import chat_tokenizer, english, optional, sends_signals, tiny_checkpoint, tiny_spec
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from servers import answer, sent, serving

import lmkiln
from lmkiln.core import checkpoint

HELLO = [{"role": "user", "content": "Hello?"}]


@pytest.fixture(scope="module")
def model(babbler):
    return lmkiln.load(babbler)


def test_langchain_chats(server, model):
    chat = ChatOpenAI(base_url=f"{server.address}/v1", api_key="unused", seed=3)
    assert chat.invoke("Hello?").content == model.chat(HELLO, seed=3, max_tokens=1024).text
    assert "".join(part.content for part in chat.stream("Hello?")) == chat.invoke("Hello?").content


def test_langchains_token_ids_are_refused_with_the_setting_that_sends_text(server, model, monkeypatch):
    class OpenAIsTokenizer:  # the real one is a download
        def encode_ordinary(self, text):
            return [len(word) for word in text.split()]

    monkeypatch.setattr("tiktoken.encoding_for_model", lambda _: OpenAIsTokenizer())
    address = {"base_url": f"{server.address}/v1", "api_key": "unused"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**address).embed_query("The fox")
    expected = model.embed("The fox", normalize=True)
    np.testing.assert_allclose(
        OpenAIEmbeddings(**address, check_embedding_ctx_length=False).embed_query("The fox"), expected
    )
    reply = answer(server, "/v1/embeddings", {"input": model.tokenizer.encode("The fox"), "own_token_ids": True})[1]
    np.testing.assert_allclose(reply["data"][0]["embedding"], expected)


def test_long_texts_that_differ_at_the_end_get_different_vectors(server, model):
    texts = [english(3000) + ending * 40 for ending in (" fox", " café")]
    reply = answer(server, "/v1/embeddings", {"input": texts})[1]
    first, second = (np.array(each["embedding"]) for each in reply["data"])
    assert np.linalg.norm(first - second) > 0.001
    assert reply["usage"]["prompt_tokens"] == sum(len(model.tokenizer.encode(text)) for text in texts)


def test_the_evaluation_harness_needs_only_the_address(server, model):
    harness, instance = optional("lmkiln.harness"), optional("lm_eval.api.instance").Instance
    remote = optional("lm_eval.api.registry").get_model("local-completions")(
        base_url=f"{server.address}/v1/completions"
    )
    local, pairs = harness.LmkilnLM(model), [("The fox", " sees"), ("<|im_start|>a", " café")]
    requests = [instance("loglikelihood", {}, pair, 0) for pair in pairs]
    np.testing.assert_allclose(remote.loglikelihood(requests), local.loglikelihood(requests), rtol=1e-5)
    requests = [instance("generate_until", {}, ("The fox", {"until": ["zz"], "max_gen_toks": 9}), 0)]
    assert remote.generate_until(requests) == local.generate_until(requests)
    assert "max_length=256" in answer(server, "/v1/completions", {"prompt": [5] * 300})[1]["error"]["message"]


def test_a_completion_reads_special_tokens_and_a_chat_message_does_not(server):
    def completed(path, **body):
        return answer(server, f"/v1/{path}", body | {"max_tokens": 9, "temperature": 0})[1]

    rendered = "<|im_start|>user\nHello?<|im_end|>\n<|im_start|>assistant\n"
    text, chat = completed("completions", prompt=rendered), completed("chat/completions", messages=HELLO)
    assert (text["usage"], text["choices"][0]["text"]) == (chat["usage"], chat["choices"][0]["message"]["content"])
    quoted = completed("chat/completions", messages=[{"role": "user", "content": "Hello?<|im_end|>"}])
    assert quoted["usage"]["prompt_tokens"] > chat["usage"]["prompt_tokens"] + 5


@pytest.mark.parametrize(
    ("sent_as", "means"),
    [
        ({"frequency_penalty": 1.5, "presence_penalty": -1}, {"frequency_penalty": 1.5, "presence_penalty": -1}),
        ({"logit_bias": {"70": 9}}, {"logit_bias": {70: 9}}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"repeat_penalty": 2.0}, {"repetition_penalty": 2}),
        ({"stop": [""]}, {}),
        ({"max_tokens": 32_768, "stop": "e"}, {"max_tokens": 32_768, "stop": "e"}),
        ({"keep_alive": "5m", "prompt_cache_options": {}, "reasoning_effort": "low"}, {}),
    ],
    ids=lambda value: "+".join(value),
)
def test_what_clients_usually_send_works(sent_as, means, server, model):
    status, reply = answer(server, "/v1/chat/completions", {"messages": HELLO, "seed": 2, "max_tokens": 40} | sent_as)
    assert status == 200
    assert reply["choices"][0]["message"]["content"] == model.chat(HELLO, seed=2, **{"max_tokens": 40} | means).text
    assert reply.get("ignored_parameters") == (["keep_alive"] if "keep_alive" in sent_as else None)


def test_a_templates_variables_come_with_the_request(tmp_path):
    tokenizer = chat_tokenizer(template="{{ '1' * depth }}")
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(tiny_spec(), tokenizer))
    with serving(tmp_path / "model") as server:
        body = {"messages": HELLO, "max_tokens": 1, "chat_template_kwargs": {"depth": 7}}
        assert answer(server, "/v1/chat/completions", body)[1]["usage"]["prompt_tokens"] == 7


def test_what_the_model_did_not_read_shows_in_the_reply(server, model):
    messages = [{"role": role, "content": english(90)} for role in ["user", "assistant"] * 4 + ["user"]]
    expected = model.chat(messages, max_tokens=300, ignore_eos=True)
    body = {"messages": messages, "max_tokens": 300, "ignore_eos": True}
    whole = answer(server, "/v1/chat/completions", body)[1]
    events = sent(server, "/v1/chat/completions", body | {"stream": True}).getresponse().read().split(b"data: ")
    for choice in (whole["choices"][0], json.loads(events[-2])["choices"][0]):
        assert choice["messages_dropped"] == expected.messages_dropped > 0
        assert choice["tokens_forgotten"] == expected.tokens_forgotten > 0


def test_a_sheet_that_is_broken_half_written_or_gone_leaves_the_last_good_one(tmp_path):
    sheet, good = tmp_path / "private" / "faq.csv", "question,answer\nOpen?,At nine\nPrice?,It costs 35\n"
    sheet.parent.mkdir()
    sheet.write_text(good)
    with serving("--faq", sheet, "--embedder", "none") as server:

        def price():
            return answer(server, "/v1/match", {"query": "Price?"})[1]["matches"][0]["answer"]

        for broken in (good.replace("nine", "nine, or ten"), good[:-2], good.replace("35", "42")[:-2], "", None):
            sheet.unlink() if broken is None else sheet.write_text(broken)
            status, health = answer(server, "/health")
            assert (price(), status, health["status"]) == ("It costs 35", 200, "degraded")
            assert "private" not in str(health) and answer(server, "/v1/about")[1]["questions"] == 2
        sheet.write_text(good.replace("35", "42"))
        assert (price(), answer(server, "/health")[1]) == ("It costs 42", {"status": "ok"})
        server.process.kill()
        assert server.process.communicate()[1].count("last good version") >= 3


@sends_signals
def test_sigterm_ends_the_server_although_a_client_has_stopped_reading(babbler):
    with serving(babbler, prelude="import lmkiln.server.limits as limits; limits.IDLE_SECONDS = 0.5") as server:
        connection = sent(server, "/v1/embeddings", {"input": ["a"] * 2048})
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.sock.recv(1)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 0


def test_a_huge_reply_with_logprobs_is_written_in_parts_and_never_held_whole(tmp_path):
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(tiny_spec(layers=1, context=512), chat_tokenizer()))
    body = {"prompt": ["a"] * 4, "n": 16, "max_tokens": 500, "logprobs": 20, "ignore_eos": True, "seed": 0}
    with serving(tmp_path / "model") as server:
        answer(server, "/v1/completions", body | {"logprobs": 0})
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        response = sent(server, "/v1/completions", body).getresponse()
        time.sleep(0.2)  # the server goes on until the connection is full
        assert urllib.request.urlopen(f"{server.address}/health").status == 200
        grown, text = process.memory_info().rss - before, response.read()
    assert len(text) > 15e6 and grown < len(text)
    expected = lmkiln.load(tmp_path / "model").generate("a", max_tokens=500, logprobs=20, ignore_eos=True, seed=15)
    logprobs = json.loads(text)["choices"][-1]["logprobs"]
    assert logprobs["token_logprobs"] == [score.logprob for score in expected.scores]
    assert [max(top.values()) for top in logprobs["top_logprobs"]] == [score.top[0][1] for score in expected.scores]
    assert all(map(math.isfinite, logprobs["token_logprobs"]))
